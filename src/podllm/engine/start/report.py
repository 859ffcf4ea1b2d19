"""The pre-flight on its own, for `podllm check`."""

import dataclasses
import json
from contextlib import suppress
from typing import Any

from podllm.config import Config
from podllm.engine.options import EngineOptions
from podllm.engine.start.clock import StartupClock
from podllm.engine.start.prepare import run_preflight, start_download
from podllm.errors import StartupError
from podllm.fields.values import json_or_text
from podllm.models.shape import Shape
from podllm.system.logs import HIDDEN, redact_values

_SECRETS = ("hf_token", "podllm_api_key")
_ALSO_VLLMS = {"disable_log_stats", "enable_log_requests"}
_NAMES_OF_FILES = ("model", "tokenizer", "hf_config_path", "spec_model")
_SHOWN_AS_TYPED = (*_NAMES_OF_FILES, "tool_call_parser", "reasoning_parser")


def make_report(config: Config) -> dict[str, Any]:
    """Run the pre-flight, and return its results as plain JSON values with no secret among them."""
    settings, findings = config.settings, config.findings
    report: dict[str, Any] = {"settings": settings.model_dump(), "engine": {}}
    report |= {"automatic": {}, "parsers": {}, "estimate": {}}
    try:
        with start_download(config, eager=False) as download:
            engine, model = run_preflight(config, StartupClock(), download, starting=False)
        if model:
            weights = sum(resolved.weights_bytes for resolved in download.models)
            report["estimate"] = _estimate(engine, model, weights)
        if parsers := engine.parsers:
            report["parsers"] = {
                "tool_call_parser": parsers.tool,
                "reasoning_parser": parsers.reasoning,
            }
        report["engine"] = {name: _shown(engine, name) for name in sorted(engine.given)}
        report["engine"] |= settings.model_dump(include=_ALSO_VLLMS, exclude_unset=True)
        report["automatic"] = {name: _shown(engine, name) for name in sorted(engine.automatic)}
        if "hf_overrides" in report["automatic"]:  # From ROPE_SCALING or ROPE_THETA.
            report["engine"]["hf_overrides"] = report["automatic"].pop("hf_overrides")
    except StartupError as error:
        for message in error.message.splitlines():
            findings.error(message)
    report |= {"warnings": findings.warnings, "errors": findings.problems}
    for values in (report["settings"], report["engine"]):
        values.update({name: HIDDEN for name in _SECRETS if values.get(name)})
    return dict(redact_values(json.loads(json.dumps(report, default=_plain))))


def _estimate(engine: EngineOptions, model: Any, weights: int) -> dict[str, int]:
    """The memory that vLLM's `ModelConfig` implies. What cannot be worked out is left out."""
    sizes = {"weights_bytes": weights} if weights else {}
    context = engine.args.max_model_len if engine.args.max_model_len > 0 else model.max_model_len
    sizes["context_tokens"] = context
    with suppress(ValueError):
        dtypes = engine.args.kv_cache_dtype, engine.args.mamba_ssm_cache_dtype
        shape = Shape.read(model.hf_text_config.to_dict(), model.dtype.itemsize, *dtypes)
        is_encoder = model.attn_type == "encoder_only"
        sizes["kv_cache_bytes"] = 0 if is_encoder else shape.cache_bytes(context)
    return sizes


def _shown(engine: EngineOptions, name: str) -> Any:
    value, given = getattr(engine.args, name), engine.given.get(name)
    if given and name in _SHOWN_AS_TYPED:
        return given.text
    return json_or_text(given.text) if given and dataclasses.is_dataclass(value) else value


def _plain(value: Any) -> Any:
    if not dataclasses.is_dataclass(value):
        return str(value)
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
