"""What `podllm status` reports, as plain JSON values."""

import asyncio
from collections.abc import Mapping

from podllm.client import lookup
from podllm.client.management import Api, Json
from podllm.client.target import Target
from podllm.client.transport import Transport
from podllm.config import Findings
from podllm.deploy import endpoints
from podllm.deploy.describe import describe_price, facts
from podllm.deploy.pools import read_catalog
from podllm.errors import PodllmError

_HEALTH_SECONDS = 10


async def list_endpoints(environ: Mapping[str, str]) -> Json:
    async with Api(environ) as api:
        listed = await api.list(lookup.PATH, "endpoints")
    rows = [
        {"name": one["name"], "id": one["id"]}
        | {key.lower(): facts(one).get(key, "") for key in ("type", "GPUs", "workers")}
        for one in listed
    ]
    return {"endpoints": rows}


async def read_status(name: str, environ: Mapping[str, str]) -> Json:
    findings = Findings()
    async with Api(environ) as api:
        endpoint = await endpoints.get(api, name)
        workers = await endpoints.list_workers(api, endpoint)
    target, catalog = lookup.target_of(endpoint, environ), await read_catalog(environ, findings)
    if not endpoint["workers"]["max"]:
        findings.warn(
            "It may have no workers, so it cannot answer. RunPod does that to an endpoint after a "
            "week without use; `podllm deploy` undoes it."
        )
    # A load balancer has no queue, and any call to it would start a worker.
    jobs = None if lookup.is_load_balancer(endpoint) else await _count_jobs(target, findings)
    return {
        "id": endpoint["id"],
        "name": endpoint["name"],
        "url": target.url,
        "settings": facts(endpoint),
        "price": describe_price(endpoint, catalog),
        "price_per_hour": catalog.worker_price(endpoint.get("gpu")),
        "workers": workers,
        "jobs": jobs,
        "warnings": findings.warnings,
    }


async def _count_jobs(target: Target, findings: Findings) -> Json | None:
    transport = Transport(target)
    try:
        async with asyncio.timeout(_HEALTH_SECONDS):
            return (await transport.call("GET", "/health")).get("jobs")
    except (PodllmError, TimeoutError) as error:
        findings.warn(f"Its jobs could not be counted. {error}")
        return None
    finally:
        await transport.close()
