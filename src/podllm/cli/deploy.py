"""`podllm deploy`."""

import asyncio
import sys
from contextlib import nullcontext, redirect_stdout
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from podllm.cli.output import AsJson, Yes, confirm, environment, print_json, print_warnings
from podllm.cli.plan import Concurrency, Context
from podllm.errors import InvalidRequest

if TYPE_CHECKING:
    from podllm.deploy.choices import Choices


def _option(panel: str, meaning: str, value: str, **limits: Any) -> Any:
    return typer.Option(help=meaning, metavar=value, rich_help_panel=panel, **limits)


_container = partial(_option, "Each worker")
_scaling = partial(_option, "Scaling")


def deploy(
    command: typer.Context,
    model: Annotated[
        str | None,
        typer.Argument(metavar="MODEL|FILE", help="A hub id, or an endpoint's .yaml file."),
    ] = None,
    name: Annotated[str | None, typer.Option(help="The endpoint to create or update.")] = None,
    context: Context = None,
    concurrency: Concurrency = None,
    load_balancer: Annotated[
        bool | None, typer.Option("--load-balancer/--queue", help="A queue by default.")
    ] = None,
    image: Annotated[str | None, _container("Built from podllm's Dockerfile.", "IMAGE")] = None,
    package: Annotated[
        str | None, _container("A wheel, archive or git URL; by default this podllm's.", "URL")
    ] = None,
    registry: Annotated[str | None, _container("A registry login stored at RunPod.", "ID")] = None,
    gpu: Annotated[str | None, _container("GPU pools; by default as planned.", "POOL,...")] = None,
    gpus: Annotated[
        int | None, _container("How many GPUs; by default as planned.", "N", min=1)
    ] = None,
    volume: Annotated[str | None, _container("A network volume, or none.", "ID")] = None,
    disk: Annotated[
        int | None, _container("By default, enough for the weights.", "GB", min=1)
    ] = None,
    env: Annotated[
        list[str] | None, _container("Send this variable, even a secret.", "NAME=VALUE")
    ] = None,
    unset: Annotated[list[str] | None, _container("Remove this variable.", "NAME")] = None,
    min_workers: Annotated[int | None, _scaling("Always on; 0 by default.", "N", min=0)] = None,
    max_workers: Annotated[int | None, _scaling("2 by default; 0 pauses.", "N", min=0)] = None,
    idle_timeout: Annotated[
        int | None,
        _scaling("When an idle worker stops; 60 by default.", "SECONDS", min=1, max=3600),
    ] = None,
    job_timeout: Annotated[
        int | None, _scaling("A job's time limit; 600 by default.", "SECONDS", min=1)
    ] = None,
    queue_delay: Annotated[
        float | None, _scaling("Add a worker after this wait; 4 by default.", "SECONDS", min=0.5)
    ] = None,
    requests_per_worker: Annotated[
        int | None, _scaling("Or add one for each N requests.", "N", min=1)
    ] = None,
    flashboot: Annotated[str | None, _scaling("On by default.", "on|off|priority")] = None,
    wait: Annotated[
        float,
        typer.Option(min=0, metavar="SECONDS", help="How long to wait for an answer; 0 skips it."),
    ] = 1800,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show what would change, and change nothing.")
    ] = False,
    check: Annotated[
        bool, typer.Option("--check", help="Like --dry-run, but exit 1 if anything would.")
    ] = False,
    as_json: AsJson = False,
    yes: Yes = False,
) -> None:
    """Create or update a RunPod endpoint, from a file or from flags, and prove that it answers.

    A file is the whole endpoint. Flags change only what they name. A failed update is undone.

    Example: podllm deploy Qwen/Qwen3-8B --name chat
    """
    from podllm.config import Findings
    from podllm.deploy import deployment
    from podllm.deploy.proposal import hide_secrets_of

    environ, findings, is_preview = environment(), Findings(), dry_run or check
    choices = _read_choices(command.params, environ)
    hide_secrets_of(choices)
    with redirect_stdout(sys.stderr) if as_json else nullcontext():
        try:
            proposal = deployment.prepare(
                choices, environ, findings, needs_key=check or not dry_run
            )
        finally:
            print_warnings(findings.warnings)
        print(proposal.describe())
        if is_preview:
            result = proposal.shown_request()
        else:
            if proposal.changes:
                confirm("Go ahead?", yes)
            elif wait and not proposal.is_paused:
                confirm("Send it a job, which may start a worker?", yes)
            result = asyncio.run(deployment.apply(proposal, environ, wait))
    if as_json:
        print_json(result)
    if check and proposal.changes:
        raise typer.Exit(1)


def _read_choices(params: dict[str, Any], environ: dict[str, str]) -> "Choices":
    from podllm.deploy import endpoint_file
    from podllm.deploy.choices import Choices
    from podllm.deploy.variables import read_assignments

    flags = {key: params[key] for key in Choices.model_fields if params.get(key) not in (None, ())}
    if flags.get("model", "").lower().endswith(endpoint_file.SUFFIXES):
        path = Path(flags.pop("model"))
        if flags:
            named = ", ".join("--" + key.replace("_", "-") for key in flags)
            raise InvalidRequest(f"{named} cannot go with {path}, which is the whole endpoint.")
        return endpoint_file.read(path, environ)
    if not flags.get("name", "").strip():
        raise InvalidRequest("Give the endpoint's --name, or its file, such as chat.yaml.")
    given = read_assignments(flags.get("env", []))
    flags["env"] = {name: value for name, value in given.items() if value}
    flags["unset"] = (*flags.get("unset", ()), *(given.keys() - flags["env"].keys()))
    return Choices(**flags)
