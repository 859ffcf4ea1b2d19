"""Structured output, from each of its spellings to vLLM's `structured_outputs`."""

import json
from typing import Any

from podllm.errors import InvalidRequest
from podllm.fields.casts import FLAG, OBJECT, TEXT, Cast, expect, list_of, show, to_object
from podllm.fields.names import unknown_name

GUIDED = {f"guided_{kind}": kind for kind in ("json", "regex", "choice", "grammar")}
OLD_SPELLINGS = (*GUIDED, "guided_decoding")
SPELLINGS = ("structured_outputs", "response_format", *OLD_SPELLINGS)


def _to_choices(value: Any) -> list[str]:
    expect(value)
    return list(list_of(TEXT, "").convert(value))


_SCHEMA = Cast("a JSON schema, as an object or as JSON text", to_object)
_KINDS = {
    "json": _SCHEMA,
    "regex": TEXT,
    "choice": Cast("a list of one or more texts", _to_choices),
    "grammar": TEXT,
    "json_object": FLAG,
    "structural_tag": Cast("an object", lambda value: json.dumps(to_object(value))),
}
# vLLM takes these with a request, but its back ends read them from the engine's configuration.
_ENGINE_WIDE = ("disable_any_whitespace", "disable_additional_properties", "whitespace_pattern")


def dead_end() -> InvalidRequest:
    """Return the error of a constrained sample that has no token to go on with."""
    return InvalidRequest(
        "structured_outputs left no token to go on with. Either no text can meet it, or "
        "allowed_token_ids, bad_words or min_tokens rules out what it needs.",
        "structured_outputs",
    )


def schema_constraint(constraint: dict[str, Any] | None) -> dict[str, Any] | None:
    """Return what a finished answer is validated against, if the constraint has a schema."""
    match constraint:
        case {"json_object": True}:
            return {"json": {"type": "object"}}
        case {"json": _} | {"structural_tag": _}:
            return constraint
    return None


def read_constraint(spelling: str, value: Any) -> dict[str, Any] | None:
    """Return one constraint such as `{"regex": ...}`, or None for plain text."""
    if spelling in GUIDED:
        return {GUIDED[spelling]: _KINDS[GUIDED[spelling]].read(spelling, value)}
    fields = OBJECT.read(spelling, value)
    if spelling == "response_format":
        return _read_response_format(fields)
    return _read_structured_outputs(fields)


def _read_structured_outputs(fields: dict[str, Any]) -> dict[str, Any] | None:
    constraint = {}
    for name, value in fields.items():
        path = f"structured_outputs.{name}"
        if name not in _KINDS and name not in _ENGINE_WIDE:
            raise unknown_name(name, _KINDS, "structured_outputs")
        if value is None or value is False:
            continue
        if name in _ENGINE_WIDE:
            raise InvalidRequest(
                f"{path} cannot be set per job. The operator sets the back end's options "
                "with STRUCTURED_OUTPUTS_CONFIG.",
                path,
            )
        if (cast := _KINDS[name].read(path, value)) is not False:
            constraint[name] = cast
    if len(constraint) > 1:
        raise InvalidRequest(
            f"structured_outputs takes one constraint, got {' and '.join(constraint)}",
            "structured_outputs",
        )
    return constraint or None


def _read_response_format(fields: dict[str, Any]) -> dict[str, Any] | None:
    match fields.get("type"):
        case "text":
            return None
        case "json_object" if not (fields.get("schema") or fields.get("json_schema")):
            return {"json_object": True}
        case "json_object" | "json_schema":
            holder = OBJECT.read("response_format.json_schema", fields.get("json_schema") or fields)
            path = "response_format.json_schema.schema"
            return {"json": _SCHEMA.read(path, holder.get("schema"))}
        case "structural_tag":
            return {"structural_tag": json.dumps(fields)}
        case other:
            raise InvalidRequest(
                "response_format.type must be text, json_object, json_schema or structural_tag, "
                f"got {show(other)}",
                "response_format",
            )
