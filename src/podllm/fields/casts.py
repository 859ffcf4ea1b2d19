"""Field types that cast what has one clear meaning, and refuse the rest by naming what is wanted.

The engine trusts its types: a `max_tokens` of 10.5 would hang it for every caller.
"""

import json
import math
import re
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import BaseModel, BeforeValidator, GetCoreSchemaHandler, ValidationError
from pydantic_core import CoreSchema

from podllm.errors import InvalidRequest
from podllm.fields.values import read_boolean

Model = TypeVar("Model", bound=BaseModel)

INT64_MAX = 2**63 - 1
_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")


@dataclass(frozen=True)
class Cast:
    """A field's annotation. `wanted` completes "must be ...", in refusals and in the docs."""

    wanted: str
    convert: Callable[[Any], Any]
    """Raises `ValueError` for a value that is not what is wanted."""

    def __get_pydantic_core_schema__(
        self, source: Any, handler: GetCoreSchemaHandler
    ) -> CoreSchema:
        return BeforeValidator(self._validate).__get_pydantic_core_schema__(source, handler)

    def _validate(self, value: Any) -> Any:
        try:
            return self.convert(value)
        except (ValueError, OverflowError, RecursionError):
            raise ValueError(f"must be {self.wanted}, got {show(value)}") from None

    def read(self, name: str, value: Any) -> Any:
        """Cast a value that is no model's field."""
        try:
            return self._validate(value)
        except ValueError as error:
            raise InvalidRequest(f"{name} {error}", name) from None


def read_model(model: type[Model], fields: Mapping[str, Any], typed: Mapping[str, str]) -> Model:
    """Validate, naming every bad field as the caller `typed` it."""
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        raise explain(error, typed) from None


def explain(error: ValidationError, typed: Mapping[str, str] | None = None) -> InvalidRequest:
    """Turn pydantic's errors into one sentence. Its `param` is the first bad field."""
    names, sentences = [], []
    for fault in error.errors()[:10]:
        name = ".".join((typed or {}).get(str(part), str(part)) for part in fault["loc"])
        why = fault["msg"].removeprefix("Value error, ")
        names.append(name)
        sentences.append(f"{name}{' ' if why.startswith('must ') else ': '}{why}" if name else why)
    return InvalidRequest("; ".join(sentences), names[0])


def show(value: Any) -> str:
    """A value as its sender wrote it, kept short."""
    if isinstance(value, str):
        return json.dumps(value[:60] + "..." * (len(value) > 60))
    if value is None or isinstance(value, bool | float):
        return json.dumps(value)
    return reprlib.repr(value)


def expect(condition: object) -> None:
    if not condition:
        raise ValueError


def to_number(value: Any) -> int | float:
    if isinstance(value, str):
        text = value.strip()
        expect(len(text) < 100 and _NUMBER.fullmatch(text))
        value = int(text) if text.lstrip("+-").isdigit() else float(text)
    expect(isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value))
    return value  # type: ignore[no-any-return]


def to_flag(value: Any) -> bool:
    expect(isinstance(value, str | int))
    return read_boolean(str(value).strip())


def to_object(value: Any) -> dict[str, Any]:
    parsed = json.loads(value) if isinstance(value, str) else value
    expect(isinstance(parsed, dict))
    return dict(parsed)


def whole(least: int = -INT64_MAX - 1, most: int = INT64_MAX, wanted: str | None = None) -> Cast:
    def convert(value: Any) -> int:
        number = to_number(value)
        expect(number == int(number) and least <= number <= most)
        return int(number)

    return Cast(wanted or f"a whole number of at least {least}", convert)


def number(least: float, most: float, *, above: bool = False) -> Cast:
    def convert(value: Any) -> float:
        real = float(to_number(value))
        expect(least <= real <= most and not (above and real == least))
        return real

    span = f"above {least:g} and at most {most:g}" if above else f"from {least:g} to {most:g}"
    return Cast(f"a number {span}", convert)


def list_of(item: Cast, wanted: str, most: int | None = None) -> Cast:
    """Cast to a list of `item`. A single item stands for a list of one."""

    def convert(value: Any) -> list[Any]:
        items = value if isinstance(value, list | tuple) else [value]
        expect(most is None or len(items) <= most)
        return [item.convert(each) for each in items]

    return Cast(wanted, convert)


def _to_text(value: Any) -> str:
    expect(isinstance(value, str) and value)
    return str(value)


FLAG = Cast("true or false", to_flag)
TEXT = Cast("a text that is not empty", _to_text)
OBJECT = Cast("an object", to_object)
TOKEN_ID = whole(0, wanted="a token id")
TOKEN_IDS = list_of(TOKEN_ID, "a list of token ids")
