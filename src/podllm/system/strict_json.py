"""JSON that every parser accepts: no NaN, no infinity, no half of a surrogate pair."""

import json
import math
import re
from typing import Any

import msgspec

MINUS_INFINITY = -9999.0
"""Stands for the logprob of an impossible token, as in OpenAI's API."""

_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode


def dumps(value: Any, *, spell_infinity: bool = False) -> bytes:
    """Serialise to UTF-8. Raises `TypeError` for what has no JSON form.

    Infinity is taken for a logprob or, with `spell_infinity`, becomes the text "Infinity".
    """
    try:
        text = _encode(value)
    except ValueError:
        text = _encode(_finite(value, spell_infinity))
    try:
        return text.encode()
    except UnicodeEncodeError:
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").encode()


def dumps_plain(value: Any) -> bytes:
    """Serialise a value of only JSON's types and finite numbers, several times quicker."""
    try:
        return msgspec.json.encode(value)
    except (UnicodeEncodeError, TypeError):  # The second for a subclass, such as numpy's float.
        return dumps(value)


def _finite(value: Any, spell: bool) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        stand_in = json.dumps(value) if spell else math.copysign(MINUS_INFINITY, value)
        return None if math.isnan(value) else stand_in
    if isinstance(value, dict):
        return {key: _finite(item, spell) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item, spell) for item in value]
    return value


def has_more_values(text: bytes, most: int) -> bool:
    """Whether JSON holds more than about `most` values, found far quicker than by parsing it.

    An object's key counts as four, for the time that it takes to parse.
    """

    def marks(text: bytes) -> int:
        return text.count(b",") + text.count(b"[") + text.count(b"{") + 4 * text.count(b":")

    if marks(text) <= most:
        return False
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    return unescaped.count(b'"') > 2 * most + 2 or marks(re.sub(rb'"[^"]*"', b"", unescaped)) > most
