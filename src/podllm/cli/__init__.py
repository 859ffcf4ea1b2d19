"""The `podllm` command. Each subcommand imports what it needs only when it runs."""

import io
import sys
from typing import Annotated

import typer

from podllm.cli import (
    batch,
    bench,
    check,
    delete,
    deploy,
    download,
    export,
    gateway,
    logs,
    plan,
    serve,
    status,
)
from podllm.errors import PodllmError
from podllm.system.logs import redact

app = typer.Typer(
    help="A serverless LLM worker: vLLM behind a RunPod endpoint.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # They print local variables, which may hold secrets.
)
app.command()(serve.serve)
app.command()(check.check)
app.command()(download.download)
app.command(context_settings=batch.CONTEXT_SETTINGS)(batch.batch)
for command in (
    *(plan.plan, deploy.deploy, export.export, status.status),
    *(logs.logs, bench.bench, delete.delete, gateway.gateway),
):
    app.command(rich_help_panel="Endpoints on RunPod")(command)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"podllm {version('podllm')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print podllm's version.")
    ] = False,
) -> None:
    """Declare the options that come before a command."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Windows redirects it in a narrow code page.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="podllm")
    except PodllmError as error:
        print(redact(error.message), file=sys.stderr)
        sys.exit(2)
