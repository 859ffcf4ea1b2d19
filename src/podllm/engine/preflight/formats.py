"""Formats of weights that the installed vLLM cannot read."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS

from podllm.config import Findings
from podllm.config.models.locate import Located
from podllm.config.names import hint
from podllm.engine.options.parser import Chosen

_PLUGINS = {"gguf": "vllm-gguf-plugin", "bitsandbytes": "vllm-bnb-plugin"}


def check_formats(chosen: Chosen, found: Sequence[Located], findings: Findings) -> None:
    args = chosen.args
    uses = [(str(located.wanted), _stored_format(located)) for located in found]
    uses += [(chosen.source(name), getattr(args, name)) for name in ("quantization", "load_format")]
    for user, method in uses:
        if method in _PLUGINS and method not in QUANTIZATION_METHODS:
            findings.error(
                f"{user} needs vLLM's {method} plugin, which is not installed. Add "
                f"{_PLUGINS[method]} to the image, or use an AWQ, GPTQ or FP8 copy of the model."
            )
    if args.quantization not in (None, *_PLUGINS, *QUANTIZATION_METHODS):
        findings.error(
            f"{chosen.source('quantization')} is {args.quantization!r}, which vLLM does not have."
            f"{hint(args.quantization, QUANTIZATION_METHODS)} Unset, it is read from the model."
        )
    if args.load_format not in ("auto", *_PLUGINS):
        _check_loader(chosen, findings)


def _stored_format(located: Located) -> str | None:
    if located.is_gguf:
        return "gguf"
    with suppress(OSError, ValueError, KeyError, TypeError):
        config = json.loads(Path(located.path, "config.json").read_bytes())
        return str(config["quantization_config"]["quant_method"])
    return None


def _check_loader(chosen: Chosen, findings: Findings) -> None:
    from vllm.model_executor.model_loader import _LOAD_FORMAT_TO_MODEL_LOADER as loaders

    if chosen.args.load_format not in loaders:
        findings.error(chosen.given["load_format"].refusal(f"one of {', '.join(loaders)}"))
