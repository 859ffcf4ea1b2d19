"""`podllm download`."""

from dataclasses import replace
from typing import Annotated

import typer

from podllm.cli.output import environment, print_warnings
from podllm.fields.values import read_path


def download(
    bake: Annotated[
        bool, typer.Option("--bake", help="Make it this image's own model, found with no settings.")
    ] = False,
    verify: Annotated[
        bool, typer.Option("--verify", help="Hash cached weights, and fetch damaged ones again.")
    ] = False,
) -> None:
    """Fetch the model, tokenizer, adapters and draft model that the settings name.

    Example: MODEL_NAME=Qwen/Qwen3-8B podllm download
    """
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress, TransferSpeedColumn

    from podllm.config import Config, baked
    from podllm.models.download import Download, check_disk
    from podllm.models.locate import CacheDirs
    from podllm.models.refs import list_model_refs

    config = Config(environment())
    settings, findings = config.settings, config.findings
    config.export()
    image = read_path(settings.baked_model_path)
    caches = replace(CacheDirs.of(settings, config.text("download_dir")), verify=verify)
    if bake:
        caches = replace(caches, searched=[image], targets=[image])
    with Download(list_model_refs(config), caches) as download:
        found = download.found(findings)
        check_disk(found, findings)
        for ref in (resolved.ref for resolved in found if not resolved.folder):
            findings.error(f"{ref} is of a kind that only vLLM itself fetches, at start.")
        print_warnings(findings.warnings)
        findings.raise_errors()
        if download.pending:
            columns = *Progress.get_default_columns(), DownloadColumn(), TransferSpeedColumn()
            with Progress(*columns, console=Console(stderr=True)) as bar:
                task = bar.add_task("Weights", total=None)
                download.wait(lambda done, total: bar.update(task, completed=done, total=total))
    if bake:
        baked.record(image, filter(None, map(config.get, baked.RECORDED)))
    for resolved in found:
        typer.echo(f"{resolved.ref} is in {resolved.folder}")
