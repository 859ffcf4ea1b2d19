"""Turns a setting's text into the value that vLLM's parser would give, more forgivingly."""

import argparse
import dataclasses
import json
import math
import re
from functools import cache
from typing import Annotated, Any

import vllm.config
from pydantic import TypeAdapter, ValidationError

from podllm.config.known import read_option_choice
from podllm.config.raw import RawSetting
from podllm.config.settings import describe_number
from podllm.fields.casts import explain
from podllm.fields.values import read_adapters, read_boolean, read_list, read_object

_CONFIGS = ("ModelConfig", "CacheConfig", "ParallelConfig", "SchedulerConfig", "LoRAConfig")
_PARSER_ERRORS = (argparse.ArgumentTypeError, TypeError, ValueError)


def is_choice(action: argparse.Action, text: str) -> bool:
    offered = action.choices or (action.metavar if isinstance(action.metavar, list) else ())
    return text.lower() in offered


def convert(action: argparse.Action, given: RawSetting) -> Any:
    """Parse a setting for this option. Raises `ValueError`, saying what is wanted."""
    if action.nargs == 0:
        return read_boolean(given.text)
    if given.bare:
        if action.nargs != "?":
            raise ValueError("followed by a value")
        return action.const
    if action.dest == "lora_modules":
        return [json.dumps(adapter) for adapter in read_adapters(given.text)]
    if action.nargs not in (None, "?"):
        return [_one(action, item) for item in read_list(given.text)]
    return _one(action, given.text)


def _one(action: argparse.Action, text: str) -> Any:
    if action.choices:
        offered = [choice for choice in action.choices if choice is not None]
        return read_option_choice(action.dest, text, offered)
    kind = _kind(action)
    if kind is dict:
        return _json_object(action, text)
    if kind in (int, float):
        return _number(action, text, kind)
    if kind is list:
        text = ",".join(read_list(text))
    elif is_choice(action, text) or action.dest == "quantization":
        text = text.lower()
    try:
        return _parse(action, text)
    except _PARSER_ERRORS as error:
        raise ValueError(f"a value that vLLM accepts ({error})") from None


def _parse(action: argparse.Action, text: str) -> Any:
    return action.type(text) if callable(action.type) else text


def _kind(action: argparse.Action) -> type:
    """Find the option's type by parsing a sample, since vLLM wraps its types in closures."""
    for sample in ("{}", "1"):
        try:
            value = _parse(action, sample)
        except _PARSER_ERRORS:
            continue
        return dict if dataclasses.is_dataclass(value) else type(value)
    return dict


def _json_object(action: argparse.Action, text: str) -> Any:
    if isinstance(action.default, str) and not text.startswith("{"):
        return _parse(action, text)  # It takes a word as well.
    try:
        value = _parse(action, text)
    except _PARSER_ERRORS as error:
        read_object(text)
        raise ValueError(f"JSON that vLLM accepts ({reason(error.__cause__ or error)})") from None
    return (
        value if isinstance(value, dict) or dataclasses.is_dataclass(value) else read_object(text)
    )


def _number(action: argparse.Action, text: str, kind: type) -> Any:
    bounds = _bounds().get(action.dest, [])
    try:
        value = _parse(action, re.sub(r"\.0*$", "", text) if kind is int else text)
        if math.isfinite(value):
            bounded: Any = Annotated[kind, None, *bounds]
            return TypeAdapter(bounded).validate_python(value)
    except _PARSER_ERRORS:
        pass
    if action.dest == "max_model_len":
        raise ValueError("a number of tokens, or auto")
    raise ValueError(describe_number(kind, bounds))


@cache
def _bounds() -> dict[str, list[Any]]:
    """The ranges that vLLM's configuration classes would refuse only later, one at a time."""
    return {
        name: [rule for rule in field.metadata if type(rule).__name__ in ("Gt", "Ge", "Lt", "Le")]
        for config in reversed(_CONFIGS)
        for name, field in getattr(vllm.config, config).__pydantic_fields__.items()
    }


def reason(error: BaseException) -> str:
    """An exception's message, without pydantic's wrapping."""
    return explain(error).message if isinstance(error, ValidationError) else str(error).strip()
