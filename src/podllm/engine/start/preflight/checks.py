"""The part of the pre-flight that needs vLLM, in order."""

from collections.abc import Sequence
from typing import Any

from vllm import platforms
from vllm.plugins import load_general_plugins

from podllm.config import Config
from podllm.engine.lora.preflight import (
    check_adapter_weights,
    check_adapters,
    plan_adapter_sources,
)
from podllm.engine.options import EngineOptions
from podllm.engine.sparse.startup import plan_sparse_attention
from podllm.engine.start.options.defaults import apply_defaults, use_local_paths
from podllm.engine.start.options.footprint import fit_batch_to_state
from podllm.engine.start.options.parser import Parser, parse_options
from podllm.engine.start.options.rope import read_rope
from podllm.engine.start.options.startup_profile import apply_profile
from podllm.engine.start.options.strays import report_strays
from podllm.engine.start.parsers.choose import choose_parsers
from podllm.engine.start.preflight import hardware
from podllm.engine.start.preflight.formats import check_formats
from podllm.engine.start.preflight.model import dry_run, fit_to_model
from podllm.engine.start.preflight.serving import check_serving
from podllm.errors import StartupError
from podllm.models.download import bytes_to_fetch, check_disk
from podllm.models.locate import ResolvedModel
from podllm.models.refs import Role


def run_checks(
    config: Config, found: Sequence[ResolvedModel], *, starting: bool
) -> tuple[EngineOptions, Any]:
    """Return the engine's options, and vLLM's `ModelConfig` if it makes one.

    Every problem goes to the findings. Without `starting`, the model may run on another machine.
    """
    findings = config.findings
    load_general_plugins()
    engine = parse_options(parser := Parser(), config)
    rope = read_rope(config)
    report_strays(parser, config)
    apply_defaults(engine)
    use_local_paths(engine, found)
    check_serving(engine)
    check_adapters(engine, findings)
    check_disk(found, findings)
    hardware.check_download_time(bytes_to_fetch(found), findings)
    errors_before = len(findings.errors)
    check_formats(engine, found)

    model = next((resolved for resolved in found if resolved.ref.role is Role.MODEL), None)
    if not model or len(findings.errors) > errors_before or (starting and findings.problems):
        return engine, None
    try:
        model_config = fit_to_model(engine, model, rope)
    except StartupError as error:
        findings.add(error)
        return engine, None
    if config.settings.use_minference:
        plan_sparse_attention(engine, model_config, config.settings, findings)
    hardware.fit_gpus(engine, model_config, hardware.visible_gpus(), here=starting)
    plan_adapter_sources(engine, model_config, config.settings, findings)
    check_adapter_weights(engine, model_config, found, findings)
    fit_batch_to_state(engine, model_config, model.weights_bytes)
    apply_profile(engine, model_config, model, config.environ)
    if not findings.problems:
        choose_parsers(engine, model_config, model)
    # With nothing to download, the engine's own start says the same just as soon.
    if not findings.problems and (not starting or any(resolved.pending for resolved in found)):
        try:
            dry_run(engine, model)
        except StartupError as error:
            if not starting and _is_about_this_machine(error.message):
                findings.warn(f"{error.message} (This may not hold where it will run.)")
            else:
                findings.add(error)
    return engine, model_config


def _is_about_this_machine(message: str) -> bool:
    """Go by the words, since vLLM refuses a device and a bad option with the same `ValueError`."""
    word = "CPU" if platforms.current_platform.is_cpu() else "GPU"
    return word in message.replace("GPU_", "").replace("CPU_", "") or "platform" in message
