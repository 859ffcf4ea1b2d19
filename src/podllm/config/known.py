"""What each tested vLLM release has, told without importing it. `make vllm-tables` reads that."""

import json
import operator
import re
from collections.abc import Collection
from contextlib import suppress
from functools import cache
from importlib import resources
from math import isfinite
from types import SimpleNamespace
from typing import Any, NamedTuple

from podllm.config.aliases import TRANSLATED, main_name, opposite
from podllm.config.settings import Settings, describe_number
from podllm.fields.values import read_boolean, read_choice, read_list, read_object
from podllm.vllm_releases import RELEASES

CAPABILITIES = (80, 86, 89, 90, 100, 120)
"""The compute capabilities of RunPod's GPUs, times ten."""
MEMORY_SHARE = 0.92
"""Of a GPU's memory, unless set. vLLM 0.32 takes this much, and 0.36 more."""
SPARSE_LATENT, W4A8_FP8 = "sparse latent", "compressed-tensors W4A8-FP8"
_DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32"}
_UNITS = {"k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_UNITS |= {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


class Table(NamedTuple):
    options: dict[str, dict[str, Any]]
    """Each option's rule: `choices`, exact `names` or a `type` with bounds, and other `words`."""
    attention: dict[str, list[int]]
    """The capabilities that suit each kind, or each model type, that not all of them suit."""
    quantization: dict[str, list[int]]
    architectures: list[str]
    suffixes: list[str]
    """The endings of an architecture's name that vLLM converts between."""
    model_types: list[str]
    """Those whose configuration vLLM reads itself, and may give another architecture."""
    transformers: list[str]
    """The model types for which vLLM can try Transformers' own code."""


@cache
def table_of(version: str) -> Table:
    file = resources.files(__package__).joinpath(f"vllm_tables/{version}.json")
    return Table(**json.loads(file.read_bytes()))


@cache
def vllm_options() -> frozenset[str]:
    return frozenset(name for version in RELEASES for name in table_of(version).options)


def is_option(variable: str) -> bool:
    name = main_name(variable.lower())
    is_vllms = not vllm_options().isdisjoint({name, opposite(name)})
    return variable.isupper() and (is_vllms or name in Settings.model_fields or name in TRANSLATED)


def check_option(name: str, rule: dict[str, Any], text: str) -> None:
    """Raise `ValueError`, saying what is wanted, where the worker would refuse this value."""
    if not rule or text.lower() in rule.get("words", ()) or text in rule.get("names", ()):
        return
    if "names" in rule:
        raise ValueError(f"one of {', '.join(rule['names'])}")
    if "choices" in rule:
        for item in read_list(text) if rule.get("type") == "list" else [text]:
            read_option_choice(name, item, rule["choices"])
    elif rule["type"] == "bool":
        read_boolean(text)
    elif rule["type"] == "object":
        read_object(text)
    else:
        read_number(text, rule)


def read_option_choice(name: str, text: str, choices: Collection[Any]) -> Any:
    return read_choice(dtype_name(text) if name.endswith("dtype") else text.lower(), choices)


def dtype_name(text: str) -> str:
    return _DTYPES.get(word := text.lower(), word.removeprefix("torch."))


def read_number(text: str, rule: dict[str, Any]) -> Any:
    """Read a number within the rule's bounds. As a count, 8k is 8,000 and 8K is 8,192."""
    kind = float if rule["type"] == "float" else int
    bounds = {key: rule[key] for key in ("gt", "ge", "lt", "le") if key in rule}
    with suppress(ValueError):
        if rule["type"] == "count" and re.fullmatch(r"\d+(\.\d+)?[kmgtKMGT]", text):
            value = kind(float(text[:-1]) * _UNITS[text[-1]])
        else:
            value = kind(re.sub(r"\.0*$", "", text))
        if isfinite(value) and all(getattr(operator, key)(value, bounds[key]) for key in bounds):
            return value
    raise ValueError(describe_number(kind, [SimpleNamespace(**bounds)]))
