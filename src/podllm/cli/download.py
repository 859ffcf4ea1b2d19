"""`podllm download`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer


def download(
    bake: Annotated[
        bool, typer.Option("--bake", help="Make it this image's own model, found with no settings.")
    ] = False,
    verify: Annotated[
        bool, typer.Option("--verify", help="Hash cached weights, and fetch damaged ones again.")
    ] = False,
) -> None:
    """Fetch the model, tokenizer, adapters and draft model that the settings name."""
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress, TransferSpeedColumn

    from podllm.config import Config, baked, read_environment
    from podllm.models.download import Download, check_disk
    from podllm.models.locate import CacheDirs, keep_found, locate_all
    from podllm.models.refs import list_model_refs
    from podllm.system.logs import hide_secrets

    config = Config(read_environment())
    settings, findings = config.settings, config.findings
    config.export()
    hide_secrets()
    refs = list_model_refs(config)
    image = Path(settings.baked_model_path).expanduser()
    caches = replace(CacheDirs.of(settings, config.text("download_dir")), verify=verify)
    if bake:
        caches = replace(caches, searched=[image], targets=[image])
    found = keep_found(locate_all(refs, caches), findings)
    check_disk(found, findings)
    for resolved in found:
        if not resolved.folder:
            findings.error(f"{resolved.ref} is of a kind that only vLLM itself fetches, at start.")
    for warning in findings.warnings:
        typer.echo(f"Warning: {warning}", err=True)
    findings.raise_errors()

    if any(resolved.pending for resolved in found):
        columns = *Progress.get_default_columns(), DownloadColumn(), TransferSpeedColumn()
        with Download(found) as weights, Progress(*columns, console=Console(stderr=True)) as bar:
            task = bar.add_task("Weights", total=weights.total)
            weights.wait(lambda done: bar.update(task, completed=done))
    if bake:
        baked.record(image, filter(None, map(config.get, baked.RECORDED)))
    for resolved in found:
        typer.echo(f"{resolved.ref} is in {resolved.folder}")
