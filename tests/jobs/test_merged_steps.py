import asyncio
from contextlib import aclosing
from types import SimpleNamespace

import pytest

from podllm.config import Settings
from podllm.errors import ServerError
from podllm.jobs.engine_protocol import HeldStep, JobScope
from podllm.jobs.formats.openai.stream import MergedSteps
from podllm.jobs.stream import Batching, pace


def merged_stream(**settings):
    """Its route writes one event for each release, as vLLM's do."""
    scope, held, released = JobScope(), [], asyncio.Queue()

    def release():
        released.put_nowait("".join(held))
        held.clear()

    def step(*texts):
        for text in texts:
            held.append(text)
            scope.hold(HeldStep(1, len(text), text == ".", release))

    async def events():
        step("a")
        while True:
            yield f"<{(text := await released.get())}>"
            if text.endswith("."):
                return

    chunks = pace(MergedSteps(events(), scope), Batching(), Settings(stream_flush_ms=0, **settings))
    return SimpleNamespace(chunks=chunks, step=step)


async def test_a_chunks_steps_become_one_event_and_the_last_step_does_not_wait():
    stream = merged_stream()
    assert await anext(stream.chunks) == "<a>"
    stream.step(*"bcd")
    assert await anext(stream.chunks) == "<bcd>"
    stream.step(*"e.")
    assert [chunk async for chunk in stream.chunks] == ["<e.>"]


async def test_steps_that_pile_up_during_an_upload_leave_together():
    stream = merged_stream()
    async with aclosing(stream.chunks):
        await anext(stream.chunks)
        stream.step(*"x" * 500)
        assert await anext(stream.chunks) == f"<{'x' * 500}>"


async def test_a_backlog_past_the_result_limit_fails_the_job():
    stream = merged_stream(max_result_bytes=100)
    await anext(stream.chunks)
    stream.step(*"x" * 101)
    with pytest.raises(ServerError, match="MAX_RESULT_BYTES"):
        await anext(stream.chunks)
