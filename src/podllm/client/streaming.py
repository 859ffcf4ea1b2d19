"""Turns a job's stream into its text, each part exactly once."""

from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing
from typing import Any

from podllm.client.job import Job, JobFailed
from podllm.client.results import Usage, native_chunk
from podllm.errors import ServerError, StartupError, read_error


async def text_pieces(
    job: Job, usage: Usage, on_chunk: Callable[[Mapping[str, Any]], None]
) -> AsyncGenerator[str, None]:
    wanted, characters, finished = 0, 0, False

    def read(chunk: Any) -> str:
        nonlocal finished
        choice = native_chunk(chunk)["choices"][0]
        usage.update(chunk["usage"])
        on_chunk(chunk)
        finished = finished or choice["finish_reason"] is not None
        return str(choice["text"])

    async with aclosing(job.chunks()) as chunks:
        async for chunk in chunks:
            if isinstance(chunk, dict) and "error" in chunk:
                error = read_error(chunk)
                raise error if isinstance(error, StartupError) else JobFailed(error)
            # A repeat has a lower number. After a gap every number is higher.
            if native_chunk(chunk)["seq"] == wanted:
                wanted += 1
                if piece := read(chunk):
                    characters += len(piece)
                    yield piece
    if finished:
        return

    # A chunk is handed out once, so one whose reply was lost is found only in the result.
    output = await job.result()
    if any(isinstance(chunk, dict) and chunk.get("streamed_only") for chunk in output):
        raise ServerError("Part of the stream was lost, and the answer is too large to be kept.")
    if rest := "".join(map(read, output))[characters:]:
        yield rest
