"""Reads and writes server-sent events, as the OpenAI routes use them."""

from collections.abc import AsyncGenerator, AsyncIterable, Callable
from contextlib import aclosing
from typing import Any

import msgspec

from podllm.system.strict_json import dumps_plain

DONE = "data: [DONE]\n\n"


async def split(body: AsyncIterable[bytes]) -> AsyncGenerator[str, None]:
    """Cut a response's body into whole events, each with its closing blank line."""
    rest = b""
    async for piece in body:
        *events, rest = (rest + piece).split(b"\n\n")
        for event in events:
            yield event.decode(errors="replace") + "\n\n"


def parse(event: str) -> Any:
    """Return an event's data, or None for a comment and for [DONE]. Raises `ValueError`."""
    data = "\n".join([line[5:] for line in event.split("\n") if line[:5] == "data:"]).strip()
    return msgspec.json.decode(data) if data and data != "[DONE]" else None


def parse_all(text: str) -> list[Any]:
    """Return the data of each event in a text of whole events."""
    return [data for event in text.split("\n\n") if (data := parse(event)) is not None]


async def parsed(events: AsyncGenerator[str, None]) -> AsyncGenerator[Any, None]:
    async with aclosing(events):
        async for event in events:
            if (data := parse(event)) is not None:
                yield data


def encode(data: Any, *, named: bool, dumps: Callable[[Any], bytes] = dumps_plain) -> str:
    """Write one event. A `named` one is called after its data's `type`."""
    name = data.get("type") if named and isinstance(data, dict) else None
    return (f"event: {name}\n" if name else "") + f"data: {dumps(data).decode()}\n\n"


def is_error(event: str) -> bool:
    return event.startswith(('data: {"error"', "event: error"))
