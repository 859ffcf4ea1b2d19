"""Checks finished answers against the caller's own schema.

It runs in a process with a budget, since a `pattern` can backtrack for ever.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from functools import cache, cached_property
from typing import Any

import jsonschema
import regex
from jsonschema.exceptions import ValidationError, best_match
from referencing import Registry

from podllm.engine.structured.budget import objects_in

_LONGEST_FAULT = 300


def validator_of(schema: Any) -> Any:
    """Return a validator that fetches no `$ref`, for the draft that the schema is written in."""
    draft: Any = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    nodes = objects_in(schema)
    # OpenAPI and Zod write these older forms, and name no draft or a later one.
    bounds = (node.get(f"exclusive{end}") for node in nodes for end in ("Minimum", "Maximum"))
    if any(isinstance(bound, bool) for bound in bounds):
        draft = jsonschema.Draft4Validator
    elif draft is jsonschema.Draft202012Validator and any(
        isinstance(node.get("items"), list) for node in nodes
    ):
        draft = jsonschema.Draft201909Validator
    if isinstance(schema, dict):  # At a `$ref` to the root, it would bring the plain draft back.
        schema = {key: value for key, value in schema.items() if key != "$schema"}
    return _extended(draft)(schema, registry=Registry())


@cache
def _extended(draft: Any) -> Any:
    return jsonschema.validators.extend(draft, {"pattern": _pattern, "multipleOf": _multiple_of})


def _pattern(_: Any, pattern: str, value: Any, __: Any) -> Iterator[ValidationError]:
    """The library's own uses `re`, which lacks `\\p{L}` and `(?<name>...)`."""
    if isinstance(value, str) and not regex.search(pattern, value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _multiple_of(_: Any, step: float, value: Any, __: Any) -> Iterator[ValidationError]:
    """The library's own divides floats, and so refuses 0.07 as a multiple of 0.01."""
    if type(value) in (int, float) and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError(f"{value} is not a multiple of {step}")


class AnswerValidator:
    """For a constraint of the kind `json` or `structural_tag`."""

    def __init__(self, constraint: str) -> None:
        self._constraint = json.loads(constraint)

    def verdict(self, text: str) -> str | None:
        try:
            return self._fault(text)
        except Exception as error:  # A malformed schema trips the library in many ways.
            return unchecked(str(error))

    def _fault(self, text: str) -> str | None:
        if whole := self._validators.get(""):
            try:
                return _misfit(whole, json.loads(text))
            except json.JSONDecodeError as error:
                ending = f"It ends with {json.dumps(text[-60:])}"
                return f"is not whole JSON, as after a stop text ({error.msg}). {ending}"
        for begin, validators in self._validators.items():
            for found in re.finditer(re.escape(begin) + r"\s*", text):
                with suppress(json.JSONDecodeError):  # The tag's words may stand in free text too.
                    value, _ = json.JSONDecoder().raw_decode(text, found.end())
                    if fault := _misfit(validators, value):
                        return fault
        return None

    @cached_property
    def _validators(self) -> dict[str, list[Any]]:
        """By the text that begins their part of an answer, which is empty for all of it."""
        if "json" in self._constraint:
            return {"": [validator_of(self._constraint["json"])]}
        tag, found = json.loads(self._constraint["structural_tag"]), dict[str, list[Any]]()
        for node in [{"begin": "", "content": tag.get("format")}, *objects_in(tag)]:
            match node:
                case {"content": {"style": style}} if style != "json":
                    pass
                case {"begin": str(begin), "schema": schema} | {
                    "begin": str(begin),
                    "content": {"json_schema": schema},
                } if begin or node.get("content") is tag.get("format"):
                    found.setdefault(begin, []).append(validator_of(schema))
        return found


def unchecked(cause: str) -> str:
    return f"could not be checked against its schema: {cause[:_LONGEST_FAULT]}"


def _misfit(alternatives: list[Any], value: Any) -> str | None:
    errors = [best_match(validator.iter_errors(value)) for validator in alternatives]
    if None in errors:
        return None
    return f"does not fit its schema at {errors[0].json_path}: {errors[0].message[:_LONGEST_FAULT]}"
