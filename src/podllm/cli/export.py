"""`podllm export`."""

import asyncio
import sys
from typing import Any

from podllm.cli.output import NameOrId, environment, print_warnings


def export(name: NameOrId) -> None:
    """Print an endpoint as a file for `podllm deploy`, with no secret in it.

    Example: podllm export chat > chat.yaml
    """
    from podllm.client.management import Api
    from podllm.deploy import endpoint_file, endpoints, stock_image

    async def find() -> dict[str, Any]:
        async with Api(environment()) as api:
            return await endpoints.get(api, name)

    endpoint = asyncio.run(find())
    print(endpoint_file.write(endpoint, sys.stdout.encoding), end="")
    if endpoint.get("args") and not stock_image.package_in(endpoint["args"]):
        print_warnings(["The endpoint has a start command of its own, which this file removes."])
