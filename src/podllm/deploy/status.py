"""What `podllm status` reports, as plain JSON values."""

import asyncio
from collections import Counter
from collections.abc import Mapping

from podllm.client import lookup
from podllm.client.management import Api, Json
from podllm.client.target import Target
from podllm.client.transport import Transport
from podllm.config import Findings
from podllm.deploy import endpoint_file, endpoints
from podllm.deploy.describe import aligned, describe_price, facts
from podllm.deploy.pools import read_catalog
from podllm.errors import PodllmError

_HEALTH_SECONDS = 10
_BILLING = "/v2/billing/serverless"
_HEALTH = {
    "UNHEALTHY": "unhealthy",
    "RUNNING": "ready",
    "IDLE": "ready",
    "INITIALIZING": "starting",
    "THROTTLED": "throttled",
}
"""An endpoint's health is that of the first of these states that a worker is in."""


async def list_endpoints(environ: Mapping[str, str]) -> Json:
    findings = Findings()
    async with Api(environ) as api:
        listed = await api.list(lookup.PATH, "endpoints")
        spend = await _read_spend(api, findings)
        rows = [_summary(one, await endpoints.list_workers(api, one), spend) for one in listed]
    return {"endpoints": rows, "warnings": findings.warnings}


async def read_status(name: str, environ: Mapping[str, str]) -> tuple[Json, list[str]]:
    """Return an endpoint's report, and the lines that put its settings and price into words."""
    findings = Findings()
    async with Api(environ) as api:
        endpoint = await endpoints.get(api, name)
        workers = await endpoints.list_workers(api, endpoint)
        spend = await _read_spend(api, findings, serverlessId=endpoint["id"])
    target, catalog = lookup.target_of(endpoint, environ), await read_catalog(environ, findings)
    if not endpoint["workers"]["max"]:
        findings.warn(
            "It may have no workers, so it cannot answer. RunPod also does that to an endpoint "
            "after a week without use. `podllm deploy` with --max-workers resumes it."
        )
    # A load balancer has no queue, and any call to it would start a worker.
    jobs = None if lookup.is_load_balancer(endpoint) else await _count_jobs(target, findings)
    report = _summary(endpoint, workers, spend) | {
        "url": target.url,
        "settings": endpoint_file.values_of(endpoint),
        "price_per_hour": catalog.worker_price(endpoint.get("gpu")),
        "workers": workers,
        "jobs": jobs,
        "warnings": findings.warnings,
    }
    return report, [*aligned(facts(endpoint)), describe_price(endpoint, catalog)]


def _summary(endpoint: Json, workers: list[Json], spend: Counter[str] | None) -> Json:
    gpu, states = endpoint.get("gpu") or {}, Counter(worker["status"] for worker in workers)
    health = next((word for state, word in _HEALTH.items() if states[state]), "scaled_to_zero")
    return {
        "name": endpoint["name"],
        "id": endpoint["id"],
        "type": "load balancer" if lookup.is_load_balancer(endpoint) else "queue",
        "model": lookup.config_of(endpoint).text("model"),
        "health": health if endpoint["workers"]["max"] else "paused",
        "gpu": gpu.get("pools", []),
        "gpus": gpu.get("count", 1) if gpu else 0,
        "ready_workers": states["RUNNING"] + states["IDLE"],
        "min_workers": endpoint["workers"]["min"],
        "max_workers": endpoint["workers"]["max"],
        "spend_30_days": None if spend is None else round(spend[endpoint["id"]], 4),
    }


async def _read_spend(api: Api, findings: Findings, **query: str) -> Counter[str] | None:
    """Dollars billed in the last 30 days, by endpoint id."""
    try:
        records = await api.list(_BILLING, "records", bucketSize="day", lastN="30", **query)
    except PodllmError as error:
        findings.warn(f"The spend could not be read. {error.message}")
        return None
    spend = Counter[str]()
    for record in records:
        spend[record["serverlessId"]] += record["totalAmount"]
    return spend


async def _count_jobs(target: Target, findings: Findings) -> Json | None:
    try:
        async with Transport(target) as transport, asyncio.timeout(_HEALTH_SECONDS):
            return (await transport.call("GET", "/health")).get("jobs")
    except (PodllmError, TimeoutError) as error:
        findings.warn(f"Its jobs could not be counted. {error}")
        return None
