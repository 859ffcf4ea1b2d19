"""Finds the cell, or the part of one, that a template or `--column` names."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from podllm.batch.reading.columns import find_column, listed
from podllm.errors import InvalidRequest
from podllm.fields.values import json_or_text

AS_TEXT = ":text"
"""Ends a name whose cell is sent as it is written, even if it looks like a picture's path."""

_STEP = re.compile(r"\.([^.\[\]]+)|\[(-?\d+)\]")
_PER_SAMPLE = ("output", "finish_reason", "parsed", "reasoning", "content")


def locate(names: Collection[str], field: str) -> tuple[str, str] | None:
    """Split `a.b[0]` into the longest part that is a column, and the steps into its cell."""
    if name := find_column(names, field):
        return name, ""
    field = field.removesuffix(AS_TEXT)
    for end in (len(field), *reversed([step.start() for step in _STEP.finditer(field)])):
        if end and not _STEP.sub("", field[end:]) and (name := find_column(names, field[:end])):
            return name, field[end:]
    return None


def look_up(record: Mapping[str, Any], field: str) -> Any:
    if from_batch := is_result(record):
        record = _with_result_fields(record)
    if not (found := locate(record, field)):
        raise InvalidRequest(f"no column is named {field!r} (found: {listed(record)}).")
    column, steps = found
    value = record[column]
    if from_batch and column in _PER_SAMPLE and not steps:
        return _only(value)
    for key, index in _STEP.findall(steps):
        value = json_or_text(value) if isinstance(value, str) else value  # As a CSV cell holds it.
        value = _only(value) if key else value
        if key and isinstance(value, dict) and (name := find_column(value, key)):
            value = value[name]
        elif index and isinstance(value, list) and -len(value) <= int(index) < len(value):
            value = value[int(index)]
        else:
            held = f"a list of {len(value)}" if isinstance(value, list) else "one value or none"
            held = listed(value) if isinstance(value, dict) else held
            raise InvalidRequest(f"{field} leads nowhere: {key or index} is not in {held}.")
    return value


def is_result(names: Collection[str]) -> bool:
    """Whether these are the columns of a batch's output."""
    if "response" in names:
        return all(name in names for name in ("id", "custom_id", "error"))
    ends = ("error", "finish_reason", "embedding")
    return all(name in names for name in ("index", "id", "input")) and any(n in names for n in ends)


def _only(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _with_result_fields(result: Mapping[str, Any]) -> dict[str, Any]:
    """Let the same names reach into a result, whatever format it was written in."""
    fields = dict(result)
    if isinstance(metadata := result.get("metadata", {}), dict):
        fields["metadata"] = {"id": result["id"], **metadata}
    if "sample" in result:  # In a table, the schema's fields are columns.
        fields.setdefault("parsed", dict(result))
    return fields
