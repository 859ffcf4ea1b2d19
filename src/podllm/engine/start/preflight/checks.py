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
from podllm.engine.start.options.parser import Parser, parse_options
from podllm.engine.start.options.rope import read_rope
from podllm.engine.start.options.startup_profile import apply_profile
from podllm.engine.start.options.strays import report_strays
from podllm.engine.start.parsers.choices import Parsers
from podllm.engine.start.parsers.choose import choose_parsers
from podllm.engine.start.preflight import hardware
from podllm.engine.start.preflight.formats import check_formats
from podllm.engine.start.preflight.model import dry_run, fit_to_model
from podllm.engine.start.preflight.serving import check_serving
from podllm.errors import StartupError
from podllm.models.download import bytes_to_fetch, check_disk
from podllm.models.locate import ResolvedModel
from podllm.models.refs import Role


class Preflight:
    """Reads the options at once. Every problem goes to `findings`."""

    def __init__(self, config: Config) -> None:
        self._settings, self._findings = config.settings, config.findings
        load_general_plugins()
        parser = Parser()
        self.engine: EngineOptions = parse_options(parser, config)
        self.parsers: Parsers | None = None
        self._rope = read_rope(config)
        report_strays(parser, config)
        apply_defaults(self.engine, config.settings, config.findings)

    def check_files(self, found: Sequence[ResolvedModel]) -> bool:
        """The quick checks. Returns whether vLLM can be asked about the model."""
        use_local_paths(self.engine, found, self._settings, self._findings)
        check_serving(self.engine, self._settings, self._findings)
        check_adapters(self.engine, self._findings)
        check_disk(found, self._findings)
        hardware.check_download_time(bytes_to_fetch(found), self._findings)
        before = len(self._findings.errors)
        check_formats(self.engine, found, self._findings)
        return len(self._findings.errors) == before and _the_model(found) is not None

    def check_model(self, found: Sequence[ResolvedModel], *, starting: bool) -> Any:
        """Return vLLM's `ModelConfig`, if it makes one."""
        model, findings = _the_model(found), self._findings
        assert model
        try:
            config = fit_to_model(self.engine, model, self._rope, findings)
        except StartupError as error:
            findings.add(error)
            return None
        apply_profile(self.engine, config, model, self._settings)
        if self._settings.use_minference:
            plan_sparse_attention(self.engine, config, self._settings, findings)
        hardware.fit_gpus(self.engine, config, hardware.visible_gpus(), findings, here=starting)
        plan_adapter_sources(self.engine, config, self._settings, findings)
        check_adapter_weights(self.engine, config, found, findings)
        if not findings.problems:
            self.parsers = choose_parsers(self.engine, config, model, findings)
        # With nothing to download, the engine's own start says the same just as soon.
        if not findings.problems and (not starting or any(resolved.pending for resolved in found)):
            try:
                dry_run(self.engine, model)
            except StartupError as error:
                if not starting and _is_about_this_machine(error.message):
                    findings.warn(f"{error.message} (This may not hold where it will run.)")
                else:
                    findings.add(error)
        return config


def _the_model(found: Sequence[ResolvedModel]) -> ResolvedModel | None:
    return next((resolved for resolved in found if resolved.ref.role is Role.MODEL), None)


def _is_about_this_machine(message: str) -> bool:
    word = "CPU" if platforms.current_platform.is_cpu() else "GPU"
    return word in message.replace("GPU_", "").replace("CPU_", "") or "platform" in message
