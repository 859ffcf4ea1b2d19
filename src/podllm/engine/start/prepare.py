"""From settings to vLLM's arguments, with the weights on disk."""

import argparse
import logging
from collections.abc import Callable
from importlib.util import find_spec
from typing import TYPE_CHECKING

from podllm.config import Config, Findings
from podllm.engine.patches.imports import quick_imports
from podllm.engine.start import caches
from podllm.engine.start.clock import StartupClock
from podllm.engine.start.variables import (
    check_variables,
    do_without_a_compiler,
    drop_foreign_variables,
)
from podllm.engine.start.weights import Weights
from podllm.errors import HostError
from podllm.models.locate import CacheDirs, ResolvedModel, keep_found
from podllm.models.refs import list_model_refs
from podllm.system.fork_safety import may_fork
from podllm.system.logs import hide_secrets

if TYPE_CHECKING:
    from podllm.engine.start.preflight.checks import Preflight

log = logging.getLogger(__name__)


def prepare(
    config: Config,
    clock: StartupClock,
    weights: Weights,
    before_download: Callable[[], None] = lambda: None,
) -> argparse.Namespace:
    """Return the arguments for both the engine and its OpenAI app.

    Raises `StartupError` or `HostError`, with all problems together.
    """
    findings = config.findings
    with caches.restoring(config.settings, config.environ):
        preflight, found = read_and_locate(config, clock, weights, starting=True)
        with clock.phase("pre-flight"):
            if preflight.check_files(found) and not findings.problems:
                preflight.check_model(found, starting=True)
        for warning in findings.warnings:
            log.warning("%s", warning)
        findings.raise_errors()
        if any(resolved.pending for resolved in found):
            before_download()
            weights.fetch(found, clock)
    return preflight.engine.args


def read_and_locate(
    config: Config, clock: StartupClock, weights: Weights, *, starting: bool
) -> tuple["Preflight", list[ResolvedModel]]:
    """Import vLLM and read the options, while children see to the model's files."""
    findings = config.findings
    config.export()
    hide_secrets()
    drop_foreign_variables(findings)
    refs = list_model_refs(config)
    search = weights.search(
        refs,
        CacheDirs.of(config.settings, config.text("download_dir")),
        fetch=starting and not findings.problems,
        read=config.text("safetensors_load_strategy") in (None, "prefetch"),
    )
    with clock.phase("import"), quick_imports():
        _import_vllm(findings, needs_device=starting)
        from podllm.engine.start.preflight.checks import Preflight

        preflight = Preflight(config)
    with clock.phase("finding the model"):
        return preflight, keep_found(search.result(), findings)


def _import_vllm(findings: Findings, *, needs_device: bool) -> None:
    if not find_spec("vllm"):
        findings.error("vLLM is not installed. Install podllm with its `gpu` or `cpu` extra.")
        findings.raise_errors()
    do_without_a_compiler()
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
    elif platform.is_cuda() and may_fork():
        from podllm.engine.patches.fork import keep_cuda_closed

        keep_cuda_closed()
