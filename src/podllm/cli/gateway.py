"""`podllm gateway`."""

from typing import Annotated

import typer

from podllm.cli.output import Host, NoAuth, Port, environment


def gateway(
    endpoints: Annotated[list[str], typer.Argument(help="Names, ids or URLs.")],
    host: Host = "127.0.0.1",
    port: Port = 8000,
    no_auth: NoAuth = False,
) -> None:
    """Serve one OpenAI and Anthropic address in front of deployed endpoints.

    Example: podllm gateway chat embeddings --port 8001
    """
    import asyncio
    from contextlib import suppress

    from podllm.config import Config
    from podllm.endpoint import Address
    from podllm.gateway.server import serve
    from podllm.system.json_logs import use_json_logs
    from podllm.system.logs import configure_logging
    from podllm.system.signals import stop_as_ctrl_c

    config = Config(environment())
    config.findings.raise_errors()
    configure_logging(config.settings.log_level, config.environ)
    if config.settings.log_format == "json":
        use_json_logs(config.environ)
    stop_as_ctrl_c()
    with suppress(KeyboardInterrupt):
        asyncio.run(serve(endpoints, Address(host, port, no_auth=no_auth), config))
