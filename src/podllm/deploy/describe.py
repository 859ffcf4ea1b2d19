"""An endpoint, its price and its changes, in words. The caller hides the secrets."""

import json
import shlex

from podllm.client.lookup import is_load_balancer
from podllm.client.management import Json
from podllm.client.target import Target
from podllm.deploy.pools import Catalog
from podllm.deploy.request import FLASHBOOT_WORDS
from podllm.deploy.stock_image import package_in, shown
from podllm.deploy.variables import is_shown
from podllm.system.logs import HIDDEN

_HOURS_A_MONTH = 730


def dollars(amount: float | None) -> str:
    return "unknown" if amount is None else f"${amount:,.2f}"


def shown_variables(endpoint: Json) -> dict[str, str]:
    variables = (endpoint.get("env") or {}).items()
    return {name: value if is_shown(name, value) else HIDDEN for name, value in variables}


def facts(endpoint: Json) -> dict[str, str]:
    gpu, workers, scaling = endpoint.get("gpu") or {}, endpoint["workers"], endpoint["scaling"]
    described = {
        "type": "load balancer" if is_load_balancer(endpoint) else "queue",
        "image": endpoint.get("image"),
        "command": _command(endpoint.get("args")),
        "registry": endpoint.get("registry"),
        "GPUs": gpu and f"{gpu.get('count', 1)} x {' or '.join(gpu['pools'])}",
        "CUDA": " or ".join(gpu.get("allowedCudaVersions") or [])
        or (gpu.get("minCudaVersion") and f"{gpu['minCudaVersion']} or later"),
        "workers": f"{workers['min']} to {workers['max']}",
        "idle timeout": workers.get("idleTimeout") and f"{workers['idleTimeout']} s",
        "adds a worker": (
            f"when a job has waited {scaling['queueDelay']:g} s"
            if scaling["type"] == "QUEUE_DELAY"
            else f"for each {scaling['requestCount']} requests"
        ),
        "job timeout": f"{endpoint['timeout'] / 1000:g} s",
        "FlashBoot": FLASHBOOT_WORDS.get(endpoint["flashboot"], endpoint["flashboot"]),
        "disk": endpoint.get("disk") and f"{endpoint['disk']} GB",
        "volume": ", ".join(endpoint["networkVolumes"]),
        "ports": ", ".join(endpoint.get("ports") or []),
        **shown_variables(endpoint),
    }
    return {name: str(value) for name, value in described.items() if value}


def _command(args: str | None) -> str | None:
    if package := package_in(args):
        return f"install podllm @ {shown(package)}"
    return args and "its own"


def list_changes(existing: Json, changes: Json) -> list[str]:
    gpu = {**(existing.get("gpu") or {}), **changes.get("gpu", {})}
    changed = {**existing, **changes, "gpu": gpu}
    old, new = facts(existing), facts(changed)
    # What is shown of these may stay the same while their values change.
    old_values = {"command": existing.get("args") or "", **(existing.get("env") or {})}
    new_values = {"command": changed.get("args") or "", **(changed.get("env") or {})}
    return aligned(
        {
            name: f"{old.get(name, '(none)')} -> {new.get(name, '(none)')}"
            for name in old | new | old_values | new_values
            if old.get(name) != new.get(name) or old_values.get(name) != new_values.get(name)
        }
    )


def aligned(values: dict[str, str]) -> list[str]:
    width = max(map(len, values), default=0)
    return [f"  {name:{width}}  {value}" for name, value in values.items()]


def describe_price(endpoint: Json, catalog: Catalog) -> str:
    price, workers = catalog.worker_price(endpoint.get("gpu")), endpoint["workers"]
    if price is None:
        return f"Price: unknown, as {catalog.source} has none for these GPUs."
    in_dearest = " in the dearest pool" * (len(endpoint["gpu"]["pools"]) > 1)
    resting = (
        f"The {workers['min']} always on cost about "
        f"{dollars(price * workers['min'] * _HOURS_A_MONTH)} a month, even unused."
        if workers["min"]
        else "Unused, it scales to zero."
    )
    return (
        f"Price{in_dearest}: {dollars(price)} an hour for each worker that is starting, working or "
        f"idle, so at most {dollars(price * workers['max'])} an hour (by {catalog.source}). "
        f"{resting}"
    )


def snippets(target: Target, route: str, body: Json) -> str:
    """A curl command and an OpenAI program, both of a request that has just worked."""
    base = target.url + ("/v1" if target.is_load_balancer else "/openai/v1")
    resource = route.removeprefix("/v1/")
    arguments = ", ".join(f"{name}={json.dumps(value)}" for name, value in body.items())
    return f"""\
curl {base}/{resource} \\
  -H "Authorization: Bearer $RUNPOD_API_KEY" -H "Content-Type: application/json" \\
  -d {shlex.quote(json.dumps(body))}

import os
from openai import OpenAI
client = OpenAI(base_url="{base}", api_key=os.environ["RUNPOD_API_KEY"])
print(client.{resource.replace("/", ".")}.create({arguments}))"""
