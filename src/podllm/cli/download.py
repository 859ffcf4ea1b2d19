"""`podllm download`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from podllm.config.models.locate import Located


def download(
    bake: Annotated[
        bool, typer.Option("--bake", help="Make it this image's own model, found with no settings.")
    ] = False,
) -> None:
    """Fetch the model, tokenizer, adapters and draft model that the settings name."""
    from podllm.config import Findings, Settings, baked, read_environment, read_options
    from podllm.config.environment import export
    from podllm.config.models.download import check_disk
    from podllm.config.models.locate import Places, keep_found, locate_all
    from podllm.config.models.wanted import list_wanted
    from podllm.logs import hide_secrets

    environ, findings = read_environment(), Findings()
    settings, options = Settings.from_env(environ, findings), read_options(environ, findings)
    export(environ, options.text("hf_token"))
    hide_secrets()
    wanted = list_wanted(options, findings)
    image = Path(settings.baked_model_path).expanduser()
    places = Places([image], [image]) if bake else Places.of(settings, options)
    found = keep_found(locate_all(wanted, places), findings)
    check_disk(found, findings)
    for located in found:
        if not located.folder:
            findings.error(
                f"{located.wanted} is of a kind that only vLLM itself fetches, at start."
            )
    for warning in findings.warnings:
        typer.echo(f"Warning: {warning}", err=True)
    findings.raise_errors()

    if any(located.pending for located in found):
        _fetch_with_progress_bar(found)
    if bake:
        baked.record(image, filter(None, map(options.get, baked.RECORDED)))
    for located in found:
        typer.echo(f"{located.wanted} is in {located.folder}")


def _fetch_with_progress_bar(found: Sequence["Located"]) -> None:
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress, TransferSpeedColumn

    from podllm.config.models.download import Download

    columns = *Progress.get_default_columns(), DownloadColumn(), TransferSpeedColumn()
    with Download(found) as weights, Progress(*columns, console=Console(stderr=True)) as bar:
        task = bar.add_task("Weights", total=weights.total)
        weights.wait(lambda done: bar.update(task, completed=done))
