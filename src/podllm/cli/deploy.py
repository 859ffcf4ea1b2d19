"""`podllm deploy`."""

import asyncio
import dataclasses
import sys
from contextlib import nullcontext, redirect_stdout
from functools import partial
from typing import Annotated, Any

import typer

from podllm.cli.output import AsJson, Yes, confirm, environment, print_json, print_warnings
from podllm.cli.plan import Concurrency, Context, Model
from podllm.errors import InvalidRequest


def _option(panel: str, meaning: str, value: str, **limits: Any) -> Any:
    return typer.Option(help=meaning, metavar=value, rich_help_panel=panel, **limits)


_container = partial(_option, "Each worker")
_scaling = partial(_option, "Scaling")


def deploy(
    command: typer.Context,
    name: Annotated[str, typer.Option(help="The endpoint to create or update.")],
    model: Model = None,
    context: Context = None,
    concurrency: Concurrency = None,
    load_balancer: Annotated[
        bool | None, typer.Option("--load-balancer/--queue", help="A queue by default.")
    ] = None,
    image: Annotated[str | None, _container("Built from podllm's Dockerfile.", "IMAGE")] = None,
    package: Annotated[
        str | None, _container("podllm's wheel or git URL, for vLLM's stock image.", "URL")
    ] = None,
    registry: Annotated[str | None, _container("RunPod's login for the image.", "ID")] = None,
    gpu: Annotated[
        str | None, _container("One or more pools; else the cheapest.", "POOL,...")
    ] = None,
    gpus: Annotated[int | None, _container("GPUs; else as the plan needs.", "N", min=1)] = None,
    volume: Annotated[str | None, _container("A network volume, or none.", "ID")] = None,
    disk: Annotated[int | None, _container("Else enough for the weights.", "GB", min=1)] = None,
    env: Annotated[
        list[str] | None, _container("One more variable; empty removes it.", "NAME=VALUE")
    ] = None,
    min_workers: Annotated[int | None, _scaling("Always on; 0 by default.", "N", min=0)] = None,
    max_workers: Annotated[int | None, _scaling("2 by default.", "N", min=1)] = None,
    idle_timeout: Annotated[
        int | None, _scaling("Until an idle worker stops; 60.", "SECONDS", min=1, max=3600)
    ] = None,
    job_timeout: Annotated[int | None, _scaling("A job's limit; 600.", "SECONDS", min=1)] = None,
    queue_delay: Annotated[
        float | None, _scaling("Add a worker when a job has waited; 4.", "SECONDS", min=0.5)
    ] = None,
    requests_per_worker: Annotated[
        int | None, _scaling("Or add one for each N requests.", "N", min=1)
    ] = None,
    flashboot: Annotated[str | None, _scaling("On by default.", "on|off|priority")] = None,
    wait: Annotated[
        float, typer.Option(min=0, metavar="SECONDS", help="For a first answer; 0 sends no job.")
    ] = 1800,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show a new endpoint's request. Needs no key.")
    ] = False,
    as_json: AsJson = False,
    yes: Yes = False,
) -> None:
    """Create or update a RunPod endpoint from the settings, and wait for its first answer.

    An update replaces the settings, and keeps what no flag names.
    """
    from podllm.config import Findings
    from podllm.deploy import deployment
    from podllm.deploy.proposal import hide_secrets_of
    from podllm.deploy.request import Choices
    from podllm.deploy.variables import read_assignments

    if not name.strip():
        raise InvalidRequest("--name must not be empty.")
    flags: dict[str, Any] = command.params | {"env": read_assignments(env or [])}
    choices = Choices(**{field.name: flags[field.name] for field in dataclasses.fields(Choices)})
    environ, findings = environment(), Findings()
    hide_secrets_of(choices, environ)
    with redirect_stdout(sys.stderr) if as_json else nullcontext():
        try:
            proposal = deployment.prepare(choices, environ, findings, as_new=dry_run)
        finally:
            print_warnings(findings.warnings)
        print(proposal.describe())
        if dry_run:
            result = proposal.shown_request()
        else:
            if not proposal.existing or proposal.changes:
                confirm("Go ahead?", yes)
            elif wait:
                confirm("Send it a job, which may start a worker?", yes)
            result = asyncio.run(deployment.apply(proposal, environ, wait))
    if as_json:
        print_json(result)
