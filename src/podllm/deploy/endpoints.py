"""An account's endpoints and their workers, in RunPod's own JSON."""

import asyncio
from collections import Counter

from podllm.client import lookup
from podllm.client.lookup import PATH
from podllm.client.management import Api, Json, OutcomeUnknown
from podllm.errors import InvalidRequest

# After a create whose reply was lost, the list is read after each of these pauses, in seconds.
LOOKS_AFTER_A_LOST_REPLY = (0.0, 2.0, 4.0)
_CREATE_TRIES = 3


async def get(api: Api, name: str) -> Json:
    """Look an endpoint up, and redact its secrets from all that is printed."""
    endpoint = await lookup.get(api, name)
    lookup.hide_secrets_in(endpoint.get("env"))
    return endpoint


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


def placed(workers: list[Json]) -> list[Json]:
    """The workers that have a GPU."""
    return [worker for worker in workers if worker["status"] != "THROTTLED"]


def describe_workers(workers: list[Json]) -> str:
    """Count the workers by state, as in '1 initializing, 2 throttled'."""
    states = Counter(
        worker["status"].lower() + " on the old settings" * bool(worker.get("isStale"))
        for worker in workers
    )
    return ", ".join(f"{count} {state}" for state, count in sorted(states.items())) or "none"
