"""An account's endpoints and their workers, in RunPod's own JSON."""

import asyncio
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from podllm.client.target import Target, find_target
from podllm.deploy.api import Api, Json, OutcomeUnknown
from podllm.errors import InvalidRequest
from podllm.fields.names import hint
from podllm.system.logs import hide_secrets

PATH = "/v2/serverless"
# After a create whose reply was lost, the list is read after each of these pauses, in seconds.
LOOKS_AFTER_A_LOST_REPLY = (0.0, 2.0, 4.0)
_CREATE_TRIES = 3


async def find(api: Api, name_or_id: str) -> Json | None:
    return _choose(await api.list(PATH, "endpoints"), name_or_id)


async def get(api: Api, name_or_id: str) -> Json:
    endpoints = await api.list(PATH, "endpoints")
    if endpoint := _choose(endpoints, name_or_id):
        return endpoint
    advice = hint(name_or_id, [endpoint["name"] for endpoint in endpoints])
    raise InvalidRequest(f"No endpoint has the name or id {name_or_id!r}.{advice}", code=404)


def _choose(endpoints: list[Json], name_or_id: str) -> Json | None:
    matches = [one for one in endpoints if one["id"] == name_or_id]
    matches = matches or [one for one in endpoints if one["name"] == name_or_id]
    if len(matches) > 1:
        ids = ", ".join(one["id"] for one in matches)
        raise InvalidRequest(f"Several endpoints are named {name_or_id!r}. Give an id: {ids}.")
    if not matches:
        return None
    hide_secrets(matches[0].get("env") or {})  # Its logs and errors may quote them.
    return matches[0]


async def create(api: Api, body: Json) -> Json:
    """Create exactly one endpoint, though RunPod has no idempotency key and lets names repeat."""
    made = await _post(api, body)
    twins = [one for one in await api.list(PATH, "endpoints") if one["name"] == body["name"]]
    oldest = min([made, *twins], key=lambda one: (one["createdAt"], one["id"]))
    if oldest["id"] != made["id"]:
        await delete(api, made)
    return oldest


async def _post(api: Api, body: Json) -> Json:
    for _ in range(_CREATE_TRIES):
        try:
            return await api.call("POST", PATH, body)
        except OutcomeUnknown as error:
            cause = error.message
        for pause in LOOKS_AFTER_A_LOST_REPLY:
            await asyncio.sleep(pause)
            for endpoint in await api.list(PATH, "endpoints"):
                if endpoint["name"] == body["name"]:
                    return endpoint
    raise OutcomeUnknown(f"{cause}\nNo endpoint has appeared. It is safe to run this again.")


async def update(api: Api, endpoint: Json, changes: Json) -> Json:
    return await api.call("PATCH", f"{PATH}/{endpoint['id']}", changes)


async def delete(api: Api, endpoint: Json) -> None:
    try:
        await api.call("DELETE", f"{PATH}/{endpoint['id']}")
    except InvalidRequest as refusal:
        if refusal.code != 404:  # A first try, whose reply was lost, has done it.
            raise


async def list_workers(api: Api, endpoint: Json) -> list[Json]:
    return await api.list(f"{PATH}/{endpoint['id']}/workers", "workers")


def describe_workers(workers: list[Json]) -> str:
    """Count the workers by state, as in '1 initializing, 2 throttled'."""
    states = Counter(
        worker["status"].lower() + " on the old settings" * bool(worker.get("isStale"))
        for worker in workers
    )
    return ", ".join(f"{count} {state}" for state, count in sorted(states.items())) or "none"


def is_load_balancer(endpoint: Json) -> bool:
    return endpoint.get("type") == "LOAD_BALANCER"


def target_of(endpoint: Json, environ: Mapping[str, str]) -> Target:
    """Where the endpoint's jobs go."""
    urls = endpoint.get("requestUrls") or {}
    target = find_target(urls.get("base") or urls.get("run") or endpoint["id"], None, environ)
    return replace(target, is_load_balancer=is_load_balancer(endpoint))
