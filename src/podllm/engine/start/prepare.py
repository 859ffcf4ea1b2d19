"""From the configuration to the engine's options, with the weights on disk."""

import logging
import time
from collections.abc import Callable
from contextlib import ExitStack
from importlib.util import find_spec
from typing import Any

from rich import filesize

from podllm.config import Config, Findings
from podllm.engine.options import EngineOptions
from podllm.engine.patches.imports import quick_imports
from podllm.engine.start import caches
from podllm.engine.start.clock import StartupClock
from podllm.engine.start.variables import check_variables, set_variables
from podllm.errors import HostError
from podllm.models.download import Download
from podllm.models.locate import CacheDirs
from podllm.models.refs import list_model_refs
from podllm.system.logs import hide_secrets

log = logging.getLogger(__name__)
_LOG_PROGRESS_EVERY = 10


def prepare(
    config: Config, clock: StartupClock, children: ExitStack, before_download: Callable[[], None]
) -> EngineOptions:
    """Run the pre-flight and fetch the weights. Raises `StartupError`, with all problems together.

    `children` gets the process that may still be reading weights into the page cache.
    """
    with caches.restoring(config.settings, config.environ):
        download = children.enter_context(start_download(config, eager=True))
        engine, _ = run_preflight(config, clock, download, starting=True)
        for warning in config.findings.warnings:
            log.warning("%s", warning)
        config.findings.raise_errors()
        if download.pending:
            before_download()
            wait_for_weights(download, clock)
    return engine


def start_download(config: Config, *, eager: bool) -> Download:
    """Start the search for the model's files, which then runs beside the import of vLLM."""
    config.export()
    hide_secrets()
    refs = list_model_refs(config)
    places = CacheDirs.of(config.settings, config.text("download_dir"))
    warm = config.text("safetensors_load_strategy") in (None, "prefetch")
    return Download(refs, places, eager and not config.findings.problems, warm)


def wait_for_weights(download: Download, clock: StartupClock) -> None:
    """Wait, and log the progress. Time in which it moves does not count against the deadline."""
    seen, moved, logged = 0, time.monotonic(), 0.0

    def on_progress(done: int, total: int) -> None:
        nonlocal seen, moved, logged
        now = time.monotonic()
        if done > seen:
            clock.extend(now - moved)
            seen, moved = done, now
        if now - logged > _LOG_PROGRESS_EVERY:
            log.info("Downloading: %s of %s", filesize.decimal(done), filesize.decimal(total))
            logged = now

    with clock.phase("download"):
        download.wait(on_progress)


def run_preflight(
    config: Config, clock: StartupClock, download: Download, *, starting: bool
) -> tuple[EngineOptions, Any]:
    """Import vLLM, wait for the search, and return what `run_checks` does."""
    set_variables(config)
    with clock.phase("import"), quick_imports():
        _import_vllm(config.findings, needs_device=starting)
        from podllm.engine.start.preflight.checks import run_checks
    with clock.phase("finding the model"):
        found = download.found(config.findings)
    with clock.phase("pre-flight"):
        return run_checks(config, found, starting=starting)


def _import_vllm(findings: Findings, *, needs_device: bool) -> None:
    if not find_spec("vllm"):
        findings.error("vLLM is not installed. Install podllm with its `gpu` or `cpu` extra.")
        findings.raise_errors()
    check_variables(findings)
    from vllm import platforms

    from podllm.engine.patches.startup import assume_cpu

    platform = platforms.current_platform
    if platform.is_unspecified() or (platform.is_cuda_alike() and not platform.device_count()):
        if needs_device:
            raise HostError(
                "vLLM finds no usable GPU on this host. Check that the container was given one, "
                "and CUDA_VISIBLE_DEVICES. To run without a GPU, install podllm's `cpu` extra."
            )
        assume_cpu()
