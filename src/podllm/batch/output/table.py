"""Results as the lines of a table, for CSV and Parquet."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from podllm.batch.reading.template import as_text
from podllm.batch.results import PER_ROW_EXTRAS, PER_SAMPLE_FIELDS

Line = dict[str, Any]
Lines = Callable[[], Iterable[Line]]
"""Gives them afresh each time, since they may not fit in memory."""

_ROW = {"index": "integer", "id": None, "input": "string"}
_EMBEDDING = {**_ROW, "embedding": "vector", "error": "string"}
_ANSWER = {
    **_ROW,
    "sample": "integer",
    "output": None,
    "finish_reason": "string",
    "input_tokens": "integer",
    "output_tokens": "integer",
    "error": "string",
}
_OWN_NAMES = {*_ANSWER, *_EMBEDDING, *PER_ROW_EXTRAS, *PER_SAMPLE_FIELDS, "metadata"}


@dataclass(frozen=True)
class Layout:
    """What a batch's results hold."""

    embeds: bool = False
    schema: Mapping[str, Any] | None = None

    @cached_property
    def columns(self) -> dict[str, str | None]:
        """The columns that a table always has, each with its JSON type where that is known."""
        if self.embeds:
            return dict(_EMBEDDING)
        if self.schema is None:
            return dict(_ANSWER)
        fields = _resolved(self.schema, self.schema).get("properties")
        if not isinstance(fields, dict):
            return {**_ANSWER, "parsed": _json_type(self.schema, self.schema)}
        return _ANSWER | {
            _column(name): _json_type(one, self.schema) for name, one in fields.items()
        }

    def lines(self, result: dict[str, Any]) -> list[Line]:
        shared = {"index": result["index"], "id": result["id"], "input": as_text(result["input"])}
        metadata = result.get("metadata", {})
        if isinstance(metadata, dict):
            shared |= {f"metadata.{name}": value for name, value in metadata.items()}
        else:
            shared["metadata"] = metadata
        if "error" in result:
            return [{**shared, "error": result["error"]["message"]}]
        if "embedding" in result:
            return [{**shared, "embedding": result["embedding"]}]
        # What belongs to the row stands on its first line only, so that a column's sum is right.
        once = {f"{side}_tokens": count for side, count in result["usage"].items()}
        once |= {name: result[name] for name in PER_ROW_EXTRAS if name in result}
        return [
            {**shared, "sample": sample, **self._sample(result, sample), **({} if sample else once)}
            for sample in range(len(result["output"]))
        ]

    def describes(self, line: Line, *, in_table: bool) -> bool:
        """Whether an answered row's stored line is of this kind."""
        if not in_table:
            return ("embedding" in line, "parsed" in line) == (self.embeds, bool(self.schema))
        fields = [name for name in line if name not in _OWN_NAMES - {"parsed"}]
        has_fields = any(not name.startswith("metadata.") for name in fields)
        return line.keys() >= self.columns.keys() and has_fields == bool(self.schema)

    def _sample(self, result: dict[str, Any], sample: int) -> Line:
        line = {name: result[name][sample] for name in PER_SAMPLE_FIELDS if name in result}
        if isinstance(line.get("parsed"), dict) and "parsed" not in self.columns:
            line |= {_column(name): value for name, value in line.pop("parsed").items()}
        return line


def _column(field: str) -> str:
    return f"parsed.{field}" if field in _OWN_NAMES or field.startswith("metadata.") else field


def _resolved(part: Any, whole: Mapping[str, Any]) -> Mapping[str, Any]:
    if not isinstance(part, Mapping):
        return {}
    found = whole.get("$defs", {}).get(str(part.get("$ref")).removeprefix("#/$defs/"), part)
    return found if isinstance(found, Mapping) else {}


def _json_type(part: Any, whole: Mapping[str, Any]) -> str | None:
    """Return the one type that a part of a schema allows beside null, if there is one."""
    part = _resolved(part, whole)
    kinds = part.get("type") or [_resolved(one, whole).get("type") for one in part.get("anyOf", ())]
    kinds = [kind for kind in ([kinds] if isinstance(kinds, str) else kinds) if kind != "null"]
    return kinds[0] if len(kinds) == 1 and isinstance(kinds[0], str) else None
