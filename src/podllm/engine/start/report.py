"""The pre-flight on its own, for `podllm check`."""

import dataclasses
import json
from typing import TYPE_CHECKING, Any

from podllm.config import Config
from podllm.engine.start.clock import StartupClock
from podllm.engine.start.prepare import read_and_locate, start_download
from podllm.errors import StartupError
from podllm.fields.values import json_or_text
from podllm.system.logs import HIDDEN, redact

if TYPE_CHECKING:
    from podllm.engine.options import EngineOptions

_SECRETS = ("hf_token", "podllm_api_key")
_NAMES_OF_FILES = ("model", "tokenizer", "hf_config_path", "spec_model")
_SHOWN_AS_TYPED = (*_NAMES_OF_FILES, "tool_call_parser", "reasoning_parser")


def make_report(config: Config) -> dict[str, Any]:
    """Plain JSON values, with no secret among them."""
    settings, findings = config.settings, config.findings
    report: dict[str, Any] = {"settings": settings.model_dump(), "engine": {}}
    report |= {"automatic": {}, "parsers": {}, "estimate": {}}
    try:
        with start_download(config, eager=False) as download:
            preflight, found = read_and_locate(config, StartupClock(), download, starting=False)
        from podllm.engine.start.preflight.estimate import estimate

        engine = preflight.engine
        if preflight.check_files(found) and (model := preflight.check_model(found, starting=False)):
            report["estimate"] = estimate(engine, model, found)
        if parsers := preflight.parsers:
            report["parsers"] = {
                "tool_call_parser": parsers.tool,
                "reasoning_parser": parsers.reasoning,
            }
        shared = ("disable_log_stats", "enable_log_requests")
        report["engine"] = {name: _shown(engine, name) for name in sorted(engine.given)}
        report["engine"] |= {
            n: getattr(settings, n) for n in shared if n in settings.model_fields_set
        }
        report["automatic"] = {name: _shown(engine, name) for name in sorted(engine.automatic)}
        if "hf_overrides" in report["automatic"]:  # From ROPE_SCALING or ROPE_THETA.
            report["engine"]["hf_overrides"] = report["automatic"].pop("hf_overrides")
    except StartupError as error:
        for message in error.message.splitlines():
            findings.error(message)
    report |= {"warnings": findings.warnings, "errors": findings.problems}
    return dict(_without_secrets(json.loads(json.dumps(report, default=_plain))))


def _shown(engine: "EngineOptions", name: str) -> Any:
    value, given = getattr(engine.args, name), engine.given.get(name)
    if given and name in _SHOWN_AS_TYPED:
        return given.text
    return json_or_text(given.text) if given and dataclasses.is_dataclass(value) else value


def _plain(value: Any) -> Any:
    if not dataclasses.is_dataclass(value):
        return str(value)
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def _without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            key: HIDDEN if key in _SECRETS and item else _without_secrets(item)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [_without_secrets(item) for item in value]
    return redact(value) if isinstance(value, str) else value
