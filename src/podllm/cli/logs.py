"""`podllm logs`."""

import asyncio
import sys
from typing import Annotated

import typer

from podllm.cli.output import NameOrId, environment
from podllm.errors import InvalidRequest


def logs(
    name: NameOrId,
    tail: Annotated[int, typer.Option(min=0, max=5000, help="Past lines of each worker.")] = 100,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until Ctrl-C.")] = False,
) -> None:
    """Print the logs of an endpoint's workers, each line after its worker's id.

    Example: podllm logs chat --follow
    """
    from podllm.client.management import Api
    from podllm.deploy import endpoints, worker_logs

    environ = environment()

    def show(worker_id: str, line: str) -> None:
        print(f"{worker_id}  {line}", flush=True)

    async def read() -> None:
        async with Api(environ) as api:
            endpoint = await endpoints.get(api, name)
            if follow:
                await worker_logs.follow(api, endpoint, tail, show)
            workers = await endpoints.list_workers(api, endpoint)
            if not workers:
                print(f"{name} has no workers, and RunPod keeps no others' logs.", file=sys.stderr)
            for worker in workers:
                try:
                    for line in await worker_logs.recent_lines(api, endpoint, worker["id"], tail):
                        show(worker["id"], line)
                except InvalidRequest as refusal:
                    if refusal.code != 404:
                        raise
                    print(f"Worker {worker['id']} has no log.", file=sys.stderr)

    asyncio.run(read())
