"""Runs the operator's `wrap` around a job."""

import logging
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import AsyncExitStack, aclosing
from typing import Any, Protocol

from podllm.errors import ServerError
from podllm.jobs import sse
from podllm.jobs.engine_protocol import wrap_salt
from podllm.jobs.service import Job, encode_chunk
from podllm.jobs.shape import JobShape
from podllm.jobs.wrap.chunks import SentTexts
from podllm.jobs.wrap.view import JobView, were_texts_read

log = logging.getLogger(__name__)


class CallNext(Protocol):
    """Answers a job, with its chunks."""

    def __call__(self, job: Job, /) -> AsyncIterator[Any]: ...


Wrap = Callable[[JobView, CallNext], AsyncIterator[Any]]
Chunks = AsyncGenerator[Any, None]


async def wrapped(
    wrap: Wrap, job: JobView, shape: JobShape, answer: Callable[[Job], Chunks]
) -> Chunks:
    """Yield what the wrap yields: as SSE events for an OpenAI stream, else as chunks."""
    # A wrap that raises or returns early leaves its generators open, and the engine busy.
    async with AsyncExitStack() as opened:

        async def salted_answer(inner_job: Job) -> Chunks:
            wrap_salt.set(job.cache_salt)  # In whichever task the wrap reads the chunks.
            async with aclosing(answer(inner_job)) as chunks:
                async for chunk in chunks:
                    yield chunk

        def call_next(inner_job: Job) -> Chunks:
            opened.push_async_callback((chunks := salted_answer(inner_job)).aclose)
            return chunks

        sent = SentTexts()
        seq, chunks = 0, wrap(job, call_next)
        try:
            async for chunk in chunks:
                if shape.sse:
                    if shape.names_events and were_texts_read(job):
                        sent.follow(chunk)
                    chunk = sse.encode(chunk, named=shape.names_events, dumps=encode_chunk)
                elif isinstance(chunk, dict) and "seq" in chunk:
                    chunk = {**chunk, "seq": seq}  # The wrap may have dropped or added some.
                yield chunk
                seq += 1
        except SystemExit as error:
            log.exception("The wrap called sys.exit, which fails only job %s.", job.get("id"))
            raise ServerError("The worker's wrap raised SystemExit.") from error
        finally:
            if isinstance(chunks, AsyncGenerator):
                await chunks.aclose()
    if shape.sse and not shape.names_events:
        yield sse.DONE
