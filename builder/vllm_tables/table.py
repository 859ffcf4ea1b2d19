"""Reads the installed vLLM's table. As a program, it writes that into the package."""

import argparse
import json
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, get_args

from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES
from vllm.config import cache
from vllm.config.model import iter_architecture_defaults
from vllm.model_executor.layers import quantization
from vllm.model_executor.layers.quantization.compressed_tensors import schemes
from vllm.model_executor.model_loader import LoadFormats
from vllm.model_executor.models import ModelRegistry
from vllm.platforms.interface import DeviceCapability
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager
from vllm.transformers_utils import config as configs
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from builder.tools import ROOT
from podllm.config.aliases import opposite, why_reserved
from podllm.config.known import CAPABILITIES, SPARSE_LATENT, W4A8_FP8
from podllm.engine.options import AUTO
from podllm.engine.start.options import convert
from podllm.engine.start.options.parser import Parser
from podllm.vllm_releases import installed_version

Json = dict[str, Any]

FOLDER = ROOT / "src/podllm/config/vllm_tables"
# Names in config.json that vLLM maps to a method of its own.
_STORED_AS = {"auto-round": "inc"}
# FlashAttention's need CUDA to be imported, and suit no GPU that these do not.
_SPARSE_BACKENDS = re.compile("(FLASHMLA|FLASHINFER_MLA)_SPARSE")
_LINE = 100


def read_table(parser: Parser) -> Json:
    return {
        "options": _options(parser),
        "attention": _attention(),
        "quantization": _quantization(),
        "architectures": sorted(ModelRegistry.get_supported_archs()),
        "suffixes": [suffix for suffix, _ in iter_architecture_defaults()],
        "model_types": sorted(
            {*configs._CONFIG_REGISTRY, *getattr(configs, "_THINKER_MODEL_TYPES", ())}
        ),
        "transformers": sorted(MODEL_MAPPING_NAMES),
    }


def _options(parser: Parser) -> Json:
    """Each option's type, bounds and choices, under each of its names. Free text has none."""
    # vLLM's parser takes any text for these, since a plugin may add to them.
    parsers = {"tool_call_parser": ToolParserManager, "reasoning_parser": ReasoningParserManager}
    choices = {
        "attention_backend": [AUTO, *AttentionBackendEnum.__members__],
        "kv_cache_dtype": [
            *get_args(cache.CacheDType),
            *vars(cache).get("KV_CACHE_DTYPE_RECIPES", ()),
        ],
        "load_format": get_args(LoadFormats),
        "quantization": quantization.QUANTIZATION_METHODS,
    }
    choices["mm_processor_device"] = [AUTO, "cpu", "cuda"]  # The parser offers this host's.
    options: Json = {}
    for name, action in parser.options.items():
        if name in parsers:
            rule = {"names": sorted(parsers[name].list_registered()), "words": [AUTO]}
        else:
            rule = {"choices": sorted({*choices[name]})} if name in choices else _rule(action)
        flags = {flag[2:].replace("-", "_") for flag in action.option_strings if flag[1] == "-"}
        spellings = {name, *flags} - {opposite(name)} if not why_reserved(name) else ()
        options |= {one: rule for one in spellings if parser.name_of(one) == name}
    return dict(sorted(options.items()))


def _rule(action: argparse.Action) -> Json:
    if action.nargs == 0:
        return {"type": "bool"}
    is_list = action.nargs not in (None, "?")
    if action.choices:
        choices = sorted(str(one) for one in action.choices if one is not None)
        return {"choices": choices, "type": "list"} if is_list else {"choices": choices}
    if is_list:
        return {}
    kind = convert._kind(action)
    if kind is dict and not isinstance(action.default, str):
        return {"type": "object"}
    if kind not in (int, float):
        return {}
    rule: Json = {"type": "count" if _takes(action, "1k") else kind.__name__}
    for bound in convert._bounds().get(action.dest, ()):
        key = type(bound).__name__.lower()
        rule[key] = getattr(bound, key)
    return rule | ({"words": [AUTO]} if _takes(action, AUTO) else {})


def _takes(action: argparse.Action, text: str) -> bool:
    with suppress(argparse.ArgumentTypeError, TypeError, ValueError):
        return isinstance(convert._parse(action, text), int)
    return False


def _attention() -> Json:
    """The GPUs that have a back end for sparse latent attention, and for each family with its own.

    Every GPU has one for the other kinds.
    """
    found = defaultdict[str, set[int]](set)
    for backend in AttentionBackendEnum:
        if _SPARSE_BACKENDS.match(backend.name):
            _, package, family, *_ = backend.get_path().split(".")
            supports = backend.get_class().supports_compute_capability
            found[family if package == "models" else SPARSE_LATENT] |= {
                one for one in CAPABILITIES if supports(DeviceCapability(*divmod(one, 10)))
            }
    return {kind: sorted(capabilities) for kind, capabilities in sorted(found.items())}


def _quantization() -> Json:
    def suitable(method: str) -> list[int]:
        lowest = quantization.get_quantization_config(method).get_min_capability()
        return [one for one in CAPABILITIES if one >= lowest]

    methods = {method: method for method in quantization.QUANTIZATION_METHODS} | _STORED_AS
    found = {name: suitable(method) for name, method in sorted(methods.items())}
    # Of the schemes of compressed-tensors, this one alone has no kernel to fall back to.
    return found | {W4A8_FP8: [schemes.CompressedTensorsW4A8Fp8.get_min_capability()]}


def as_text(table: Json) -> str:
    """Write JSON with a line for each entry of a map, and lists in full lines."""

    def part(value: Any) -> str:
        if isinstance(value, dict):
            entries = (f"{json.dumps(key)}: {json.dumps(one)}" for key, one in value.items())
            return "{\n" + ",\n".join(entries) + "\n}"
        return "[\n" + ",\n".join(_filled(map(json.dumps, value))) + "\n]"

    return "{\n" + ",\n".join(f'"{name}": {part(value)}' for name, value in table.items()) + "\n}\n"


def _filled(words: Iterable[str]) -> list[str]:
    lines: list[str] = []
    for word in words:
        if lines and len(lines[-1]) + len(word) < _LINE:
            lines[-1] += f", {word}"
        else:
            lines.append(word)
    return lines


if __name__ == "__main__":
    (FOLDER / f"{installed_version()}.json").write_text(as_text(read_table(Parser())))
