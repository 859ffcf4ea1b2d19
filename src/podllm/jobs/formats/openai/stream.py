"""Cuts a route's stream into chunks of SSE text, with as few events in each as is safe.

An event is about fifty times the size of its token.
"""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from itertools import groupby
from typing import Any

from podllm.jobs import sse
from podllm.jobs.engine_protocol import HeldStep, JobScope
from podllm.jobs.service import MAX_CHUNK_BYTES
from podllm.jobs.stream import Backlog

# SSE text is JSON inside a JSON string: escaping can double it.
_CHUNK_ROOM = MAX_CHUNK_BYTES // 2 - 1000
_TEXT_KEYS = {"content", "text", "reasoning", "reasoning_content", "thinking"}
_TEXT_KEYS |= {"arguments", "partial_json"}


class MergedSteps:
    """Holds the engine's steps back, so that the route writes one event for a whole chunk."""

    def __init__(self, events: AsyncGenerator[str, None], scope: JobScope) -> None:
        self._events, self._scope = events, scope
        self._written: list[str] = []
        self._changed = asyncio.Event()
        self._ended = False

    async def generate(self, backlog: Backlog[HeldStep | None]) -> None:
        def hold(step: HeldStep) -> None:
            backlog.add(step, step.tokens, step.characters, hurry=step.last)
            self._changed.set()  # A step may make no event, and then the wait for one ends here.

        self._scope.hold = hold
        try:
            async with aclosing(self._events):
                async for event in self._events:
                    self._written.append(event)
                    self._changed.set()
        finally:
            self._scope.hold = None
            self._ended = True
            self._changed.set()
            backlog.add(None, 0, 0, hurry=True)

    async def write_chunk(self, backlog: Backlog[HeldStep | None]) -> str:
        backlog.check_size()
        if (step := backlog.take(backlog.max_bytes)[-1]) and not self._ended:
            self._changed.clear()
            step.release()
            await self._changed.wait()
        written, self._written = self._written, []
        return "".join(written)


class JoinedEvents:
    """Joins finished events into chunks, counting each as a token."""

    def __init__(self, events: AsyncGenerator[str, None], *, merge: bool = False) -> None:
        self._events, self._merge = events, merge

    async def generate(self, backlog: Backlog[str]) -> None:
        async with aclosing(self._events):
            async for event in self._events:
                backlog.check_size()
                backlog.add(event, 1, len(event.encode()))

    async def write_chunk(self, backlog: Backlog[str]) -> str:
        events = backlog.take(_CHUNK_ROOM)
        return "".join(merge_events(events) if self._merge and len(events) > 1 else events)


def merge_events(events: list[str]) -> Iterator[str]:
    """Make one event of neighbours that differ only in their texts, with the texts joined."""
    for frame, group in groupby(map(_take_texts, events), key=lambda taken: taken[0]):
        _, texts, run = zip(*group, strict=True)
        if len(run) == 1 or not texts[0]:
            yield from run
            continue
        for pieces in zip(*texts, strict=True):
            holder, key, _ = pieces[0]
            holder[key] = "".join(text for _, _, text in pieces)
        yield sse.encode(frame, named=run[0].startswith("event:"))


def _take_texts(event: str) -> tuple[Any, list[tuple[Any, str, str]], str]:
    """Return an event's data with its texts blanked, each text with its place, and the event."""
    data, texts = sse.parse(event) or {}, []
    for choice in data.get("choices") or [data]:
        # Entries for each token would be lost, even if two events had equal ones.
        if choice.get("logprobs") or choice.get("token_ids"):
            return data, [], event
        delta = choice["delta"] if isinstance(choice.get("delta"), dict) else {}
        functions = [call.get("function") or {} for call in delta.get("tool_calls") or ()]
        for holder in (choice, delta, delta.get("function_call") or {}, *functions):
            for key, text in holder.items():
                if key in _TEXT_KEYS and isinstance(text, str):
                    texts.append((holder, key, text))
                    holder[key] = ""
    return data, texts, event
