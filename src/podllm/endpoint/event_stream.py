"""An OpenAI job's chunks as the server-sent events that its HTTP client expects."""

import json
from typing import Any

import msgspec

from podllm import strict_json
from podllm.errors import PodllmError

_DONE = b"data: [DONE]\n\n"
_ANTHROPIC = "/v1/messages"
_NAMED_EVENTS = (_ANTHROPIC, "/v1/responses")
"""These routes name each event after its type, and end without `[DONE]`."""


class EventStream:
    """A chunk is SSE text or, with `RAW_OPENAI_OUTPUT=false`, a list of parsed events."""

    def __init__(self, route: str) -> None:
        self._route = route
        self._named = route in _NAMED_EVENTS
        self._last_text = b""

    def encode(self, chunks: list[bytes]) -> bytes:
        text = b"".join(map(self._encode_chunk, chunks))
        self._last_text = text or self._last_text
        return text

    def ending(self, error: PodllmError | None) -> bytes:
        """What the worker has not said itself: parsed events lack `[DONE]`, and a job that was
        ended from outside lacks its error."""
        events = self._last_text.rstrip().split(b"\n\n")
        if error is None:
            return b"" if self._named or events[-1] == _DONE.rstrip() else _DONE
        if any(map(_is_error, events[-2:])):
            return b""
        return self._encode_event(error_body(self._route, error))

    def _encode_chunk(self, chunk: bytes) -> bytes:
        value = msgspec.json.decode(chunk)
        if isinstance(value, str):
            return value.encode()
        return b"".join(map(self._encode_event, value if isinstance(value, list) else [value]))

    def _encode_event(self, event: Any) -> bytes:
        data = b"data: " + strict_json.dumps(event) + b"\n\n"
        if self._named and isinstance(event, dict):
            name = event.get("type") or ("error" if "error" in event else "message")
            return f"event: {name}\n".encode() + data
        return data


def opens_with_error(text: bytes) -> bool:
    return _is_error(text.lstrip().partition(b"\n\n")[0])


def error_body(route: str, error: PodllmError) -> dict[str, Any]:
    return {"type": "error", **error.body()} if route == _ANTHROPIC else error.body()


def _is_error(event: bytes) -> bool:
    try:
        data = json.loads(event.partition(b"data:")[2])
    except ValueError:
        return False
    return isinstance(data, dict) and (bool(data.get("error")) or data.get("type") == "error")
