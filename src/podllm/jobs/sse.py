"""Reads and writes server-sent events, as the OpenAI routes use them."""

import re
from collections.abc import AsyncGenerator, AsyncIterable, Callable
from contextlib import aclosing
from typing import Any

import msgspec

from podllm.system.strict_json import dumps_plain

DONE = "data: [DONE]\n\n"
_LAST = (DONE[:-2], "event: message_stop\n", "event: response.completed\n")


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


async def numbered(chunks: AsyncGenerator[str, None]) -> AsyncGenerator[str, None]:
    """Give each chunk's first event an id, from 0, by which a reader tells repeats and gaps."""
    async with aclosing(chunks):
        number = 0
        async for chunk in chunks:
            yield f"id: {number}\n{chunk}"
            number += 1


def split_number(chunk: str) -> tuple[int | None, str]:
    """Undo `numbered`. The number is None for a chunk that has none."""
    found = re.match(r"id: (\d{1,9})\n", chunk)
    return (int(found[1]), chunk[found.end() :]) if found else (None, chunk)


def last_event(text: str) -> str:
    return text.rstrip().rpartition("\n\n")[2]


def is_last(event: str) -> bool:
    """Whether an event closes a stream that went well."""
    return event.startswith(_LAST)


def is_error(event: str) -> bool:
    return event.startswith(('data: {"error"', "event: error"))
