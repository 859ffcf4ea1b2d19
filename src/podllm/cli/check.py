"""`podllm check`."""

import json
import sys
from contextlib import redirect_stdout
from typing import Any

import typer
from rich import filesize

from podllm.cli.output import AsJson, print_json


def check(as_json: AsJson = False) -> None:
    """Check the settings and the model without loading weights. Exit 2 on any problem.

    Example: MODEL_NAME=Qwen/Qwen3-8B MAX_MODEL_LEN=16384 podllm check
    """
    from podllm.config import Config, read_environment
    from podllm.engine.start.report import make_report
    from podllm.system.logs import configure_logging

    environ = read_environment()
    configure_logging("ERROR", environ)
    with redirect_stdout(sys.stderr):
        report = make_report(Config(environ))
    if as_json:
        print_json(report)
    else:
        print("\n".join(_lines(report)))
    if report["errors"]:
        raise typer.Exit(2)


def _lines(report: dict[str, Any]) -> list[str]:
    from podllm.config import Settings

    defaults = Settings().model_dump()
    changed = {name: value for name, value in report["settings"].items() if value != defaults[name]}
    lines = []
    for title, values in (
        ("Settings", changed),
        ("vLLM options", report["engine"]),
        ("Chosen for this machine", report["automatic"]),
    ):
        if values:
            lines += [title, *(f"  {name} = {json.dumps(values[name])}" for name in values)]
    if parsers := report["parsers"]:
        lines.append("Parsers")
        lines += [
            f"  {key} = {p['name'] or 'none'}, since {p['why']}" for key, p in parsers.items()
        ]
    if sizes := report["estimate"]:
        lines.append("Memory (an estimate; the engine needs a few GB more)")
        if "weights_bytes" in sizes:
            lines.append(f"  weights: {filesize.decimal(sizes['weights_bytes'])}")
        if "kv_cache_bytes" in sizes:
            context = f"one context of {sizes['context_tokens']:,} tokens"
            lines.append(f"  KV cache for {context}: {filesize.decimal(sizes['kv_cache_bytes'])}")
    lines += [f"Warning: {warning}" for warning in report["warnings"]]
    lines += [f"Error: {error}" for error in report["errors"]]
    return lines if report["errors"] else [*lines, "No problems found."]
