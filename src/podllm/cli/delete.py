"""`podllm delete`."""

import asyncio
from typing import Any

from podllm.cli.output import NameOrId, Yes, confirm, environment


def delete(name: NameOrId, yes: Yes = False) -> None:
    """Delete an endpoint, which stops its workers and cancels its jobs.

    Example: podllm delete chat
    """
    from podllm.client.management import Api
    from podllm.deploy import endpoints

    environ = environment()

    async def find() -> dict[str, Any]:
        async with Api(environ) as api:
            return await endpoints.get(api, name)

    async def remove() -> None:
        async with Api(environ) as api:
            await endpoints.delete(api, endpoint)

    endpoint = asyncio.run(find())
    title = f"{endpoint['name']} ({endpoint['id']})"
    confirm(f"Delete {title}, and cancel its jobs?", yes)
    asyncio.run(remove())
    print(f"Deleted {title}.")
    for volume in endpoint["networkVolumes"]:
        print(f"The volume {volume} remains, and is billed until it is deleted in the console.")
