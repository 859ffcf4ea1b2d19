"""The `podllm` command. Each subcommand imports what it needs only when it runs."""

import sys

import typer

from podllm.cli import (
    batch,
    bench,
    check,
    delete,
    deploy,
    download,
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
for command in plan.plan, deploy.deploy, status.status, logs.logs, bench.bench, delete.delete:
    app.command(rich_help_panel="Endpoints on RunPod")(command)
app.command(rich_help_panel="Endpoints on RunPod")(gateway.gateway)


def main() -> None:
    try:
        app(prog_name="podllm")
    except PodllmError as error:
        print(redact(error.message), file=sys.stderr)
        sys.exit(2)
