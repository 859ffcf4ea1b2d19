"""Workers' logs. RunPod's stream of them never ends, and is silent when the worker is."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing, suppress

from podllm.client import lookup
from podllm.client.management import Api, Json
from podllm.deploy import endpoints
from podllm.errors import InvalidRequest, ServerError
from podllm.system.tasks import task_group

QUIET_SECONDS = 2.0
"""After this much silence, the past lines are taken to have all come."""
POLL_SECONDS = 4.0
"""Between looks at the list of workers, which count against the account's rate limit."""
_CONNECT_SECONDS = 75.0


def _path(endpoint: Json, worker_id: str) -> str:
    return f"{lookup.PATH}/{endpoint['id']}/workers/{worker_id}/logs"


async def recent_lines(api: Api, endpoint: Json, worker_id: str, tail: int) -> list[str]:
    lines: list[str] = []
    connected, clock = False, asyncio.get_running_loop().time
    with suppress(TimeoutError):
        async with (
            asyncio.timeout(_CONNECT_SECONDS) as deadline,
            aclosing(api.events(_path(endpoint, worker_id), tail=str(tail))) as events,
        ):
            async for event in events:
                if event or not connected:
                    deadline.reschedule(clock() + QUIET_SECONDS)
                connected = True
                if event:
                    lines.append(_line(event))
                if len(lines) >= tail:
                    break
    if not connected:
        raise ServerError(f"RunPod did not send the log of worker {worker_id}. Try again later.")
    return lines


async def follow(
    api: Api,
    endpoint: Json,
    tail: int,
    on_line: Callable[[str, str], None],
    on_workers: Callable[[list[Json]], None] = lambda workers: None,
) -> None:
    """Pass on each line with its worker's id, also of workers that start later, until cancelled."""

    async def read(worker_id: str) -> None:
        try:
            async for event in api.events(_path(endpoint, worker_id), tail=str(tail)):
                if event:
                    on_line(worker_id, _line(event))
        except InvalidRequest as refusal:
            if refusal.code != 404:  # The worker has gone, or has no container yet.
                raise

    readers: dict[str, asyncio.Task[None]] = {}
    async with task_group() as tasks:
        while True:
            workers = await endpoints.list_workers(api, endpoint)
            on_workers(workers)
            placed = {worker["id"] for worker in endpoints.placed(workers)}
            for worker_id, reader in list(readers.items()):
                if reader.done() or worker_id not in placed:
                    readers.pop(worker_id).cancel()
            readers |= {one: tasks.create_task(read(one)) for one in placed - readers.keys()}
            await asyncio.sleep(POLL_SECONDS)


def _line(event: Json) -> str:
    return str(event.get("line", "")).rstrip("\n")
