"""`podllm serve`."""

from typing import Annotated

import typer

from podllm.cli.output import Host, NoAuth, Port


def serve(
    host: Host = "127.0.0.1",
    port: Port = 8000,
    no_auth: NoAuth = False,
    wrap: Annotated[
        str | None, typer.Option(help="Your own logic around every job.", metavar="MODULE:FUNCTION")
    ] = None,
) -> None:
    """Serve RunPod's client API and the OpenAI routes on this machine.

    Settings come from the environment and from .env.

    Example: MODEL_NAME=HuggingFaceTB/SmolLM2-135M-Instruct podllm serve
    """
    from podllm.config import Config, read_environment
    from podllm.endpoint import Address
    from podllm.jobs.wrap.loading import WrapFile
    from podllm.start import boot

    loaded = None if wrap is None else WrapFile.find(wrap).load()
    start = boot.Startup(Config(read_environment()), loaded)
    boot.serve_http(start, Address(host, port, no_auth=no_auth))
