"""An OpenAI stream's two ways into chunks of SSE text."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

from podllm.jobs.engine_protocol import HeldStep, JobScope
from podllm.jobs.formats.openai.merging import merged
from podllm.jobs.service import MAX_CHUNK_BYTES
from podllm.jobs.stream import Backlog

# SSE text is JSON inside a JSON string: escaping can double it.
_CHUNK_ROOM = MAX_CHUNK_BYTES // 2 - 1000


class JoinedEvents:
    """Joins events into chunks, counting each as a token."""

    def __init__(self, events: AsyncGenerator[str, None], *, merge: bool = False) -> None:
        self._events = events
        self._merge = merge

    async def generate(self, backlog: Backlog[str]) -> None:
        async with aclosing(self._events):
            async for event in self._events:
                backlog.check_size()
                backlog.add(event, 1, len(event.encode()))

    async def write_chunk(self, backlog: Backlog[str]) -> str:
        events = backlog.take(_CHUNK_ROOM)
        return "".join(merged(events) if self._merge else events)


class MergedSteps:
    """Holds the engine's steps back, so that the route writes one event for a whole chunk.

    An event is about fifty times the size of its token.
    """

    def __init__(self, events: AsyncGenerator[str, None], scope: JobScope) -> None:
        self._events = events
        self._scope = scope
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
