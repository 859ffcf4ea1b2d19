"""Paces a stream: generation runs ahead, and chunks are cut from its backlog."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Sized
from typing import Annotated, Any, Generic, Protocol, Self, TypeVar

from pydantic import BaseModel, ConfigDict

from podllm.config import Settings
from podllm.errors import InvalidRequest, ServerError
from podllm.fields.casts import FLAG, number, read_model, whole
from podllm.fields.names import Fields

Item = TypeVar("Item")

# An upload costs as much as several tokens, so in a large batch each stream makes fewer.
_FLUSH_MS_PER_JOB, _LONGEST_FLUSH_MS = 1, 250


class Batching(BaseModel):
    """A streamed job's own chunking."""

    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)

    min_batch_size: Annotated[int | None, whole(1)] = None
    """Tokens in the first chunk, and the fewest in any but the last."""
    max_batch_size: Annotated[int | None, whole(1)] = None
    """The most tokens in a chunk. Also `batch_size`."""
    batch_size_growth_factor: Annotated[float | None, number(1, 1000000)] = None
    """How fast chunks grow from the minimum to the maximum."""
    number_chunks: Annotated[bool, FLAG] = False
    """Begin each chunk of an OpenAI stream with `id: N`, as native chunks have `seq`."""

    @classmethod
    def read(cls, job_input: dict[str, Any]) -> Self:
        """Read this class's fields from a job's input."""
        given = Fields()
        for typed in (*cls.model_fields, "batch_size"):
            name = "max_batch_size" if typed == "batch_size" else typed
            if (value := job_input.get(typed)) is not None:
                is_size = name == "max_batch_size"  # Two names, so "5" and 5 must compare equal.
                given.add(name, whole(1).read(typed, value) if is_size else value, typed)
        own = read_model(cls, given.values, given.typed)
        least, most = own.min_batch_size, own.max_batch_size
        if least and most and least > most:
            wanted = f"min_batch_size must be at most max_batch_size ({most})"
            raise InvalidRequest(f"{wanted}, got {least}", "min_batch_size")
        return own


def flush_ms(settings: Settings, running_jobs: int) -> float:
    if "stream_flush_ms" in settings.model_fields_set:
        return settings.stream_flush_ms
    return max(settings.stream_flush_ms, min(running_jobs * _FLUSH_MS_PER_JOB, _LONGEST_FLUSH_MS))


class Backlog(Generic[Item]):
    """What has been generated and not yet sent.

    It is due when it holds the current batch size, or when its oldest token has waited
    `STREAM_FLUSH_MS` and it holds the minimum.
    """

    def __init__(self, batching: Batching, settings: Settings, running_jobs: Sized) -> None:
        self._own_maximum = batching.max_batch_size
        least = batching.min_batch_size or settings.default_min_batch_size
        self._maximum = batching.max_batch_size or max(settings.default_batch_size, least)
        self._minimum = min(least, self._maximum)
        self._batch_size: float = self._minimum
        self._growth = (
            batching.batch_size_growth_factor or settings.default_batch_size_growth_factor
        )
        self._settings, self._running_jobs = settings, running_jobs
        self.max_bytes = settings.max_result_bytes
        self._loop = asyncio.get_running_loop()
        self._entries: deque[tuple[Item, int, int, float]] = deque()
        self._tokens = 0
        self._bytes = 0
        self._hurry = False
        self.changed = asyncio.Event()

    def add(self, item: Item, tokens: int, size: int, *, hurry: bool = False) -> None:
        self._entries.append((item, tokens, size, self._loop.time()))
        self._tokens += tokens
        self._bytes += size
        self._hurry |= hurry
        # The reader is woken only when its wait may have changed, not for every token.
        reached_minimum = self._tokens - tokens < self._minimum <= self._tokens
        if hurry or reached_minimum or self._tokens >= self._batch_size:
            self.changed.set()

    def check_size(self) -> None:
        if self._bytes > self.max_bytes:
            raise ServerError(
                f"More than MAX_RESULT_BYTES ({self.max_bytes:,}) of this stream was waiting to "
                "be sent: uploads are not keeping up with generation."
            )

    async def wait_due(self, producer: asyncio.Task[None]) -> bool:
        """Wait for a chunk. At the end, return False or raise the producer's failure."""
        while not (producer.done() or self._hurry or self._tokens >= self._batch_size):
            timer = None
            flush_seconds = flush_ms(self._settings, len(self._running_jobs)) / 1000
            if flush_seconds and self._tokens >= self._minimum:
                wait = self._entries[0][3] + flush_seconds - self._loop.time()
                if wait <= 0:
                    break
                timer = self._loop.call_later(wait, self.changed.set)
            self.changed.clear()
            await self.changed.wait()
            if timer:
                timer.cancel()
        if not self._entries:
            producer.result()
        return bool(self._entries)

    def take(self, max_bytes: int) -> list[Item]:
        """Remove all that is waiting, as far as `max_bytes` and the job's own maximum allow."""
        items: list[Item] = []
        tokens = size = 0
        while self._entries:
            item, item_tokens, item_size, _ = self._entries[0]
            too_many = self._own_maximum is not None and tokens + item_tokens > self._own_maximum
            if items and (size + item_size > max_bytes or too_many):
                break
            self._entries.popleft()
            items.append(item)
            tokens += item_tokens
            size += item_size
        self._tokens -= tokens
        self._bytes -= size
        self._hurry = self._hurry and bool(self._entries)
        self._batch_size = min(self._batch_size * self._growth, self._maximum)
        return items


class Stream(Protocol[Item]):
    """One format's part in a stream."""

    async def generate(self, backlog: Backlog[Item]) -> None:
        """Add the whole answer to `backlog`, as it comes."""

    async def write_chunk(self, backlog: Backlog[Item]) -> Any:
        """Make a chunk of what is due. It may be empty."""


async def pace(
    stream: Stream[Item], batching: Batching, settings: Settings, running_jobs: Sized = ()
) -> AsyncGenerator[Any, None]:
    """Yield the stream's chunks. Closing this stops the generation, and waits for its clean-up."""
    backlog = Backlog[Item](batching, settings, running_jobs)
    producer = asyncio.create_task(stream.generate(backlog))
    producer.add_done_callback(lambda _: backlog.changed.set())
    try:
        while await backlog.wait_due(producer):
            if chunk := await stream.write_chunk(backlog):
                yield chunk
    finally:
        producer.add_done_callback(lambda done: done.cancelled() or done.exception())
        if producer.cancel():
            await asyncio.wait([producer])
