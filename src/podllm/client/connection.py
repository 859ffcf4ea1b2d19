"""Gets work done on an endpoint, local or remote: splitting, retrying and cancelling its jobs.

What is a row's own fault is returned. What is no row's fault (a dead engine, a wrong key, a failed
start) is raised.
"""

import asyncio
import logging
import os
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace
from typing import Any, Self

from podllm.client.job import Job, JobFailed, worth_repeating
from podllm.client.packing import ROWS_PER_JOB, Pack, encode, pack_rows
from podllm.client.results import Answer, Usage, read_answers
from podllm.client.streaming import text_pieces
from podllm.client.target import Target, find_target
from podllm.client.transport import Transport
from podllm.errors import InvalidRequest, PodllmError

logger = logging.getLogger(__name__)

RETRY_PAUSES: tuple[float, ...] = (0.5, 1, 2)
"""Seconds before each new try after a `server_error`."""
# Leaves other calls their turn, and keeps the polls within RunPod's rate limit.
_JOBS_PER_CALL = 64
# Each open job holds a socket, and a process may often have just 1,024.
_OPEN_JOBS = 512

_Report = Callable[[int, Answer], None]


class Connection:
    """Belongs to the event loop that first uses it."""

    def __init__(self, target: Target) -> None:
        self._transport = Transport(target)
        self._slots = asyncio.Semaphore(_OPEN_JOBS)
        self._jobs: set[Job] = set()
        self._warnings: set[str] = set()

    async def check(self) -> None:
        """Raise if the endpoint cannot be reached or refuses the key."""
        await self._transport.call("GET", "/health")

    async def answer(
        self,
        rows: Sequence[Mapping[str, Any]],
        rows_per_job: int = ROWS_PER_JOB,
        on_answer: _Report | None = None,
    ) -> list[Answer]:
        """Answer native job inputs of one prompt or conversation each, in order.

        `on_answer` hears of each as it comes, with its position, and may raise to end the call.
        """
        answers: dict[int, Answer] = {}

        def report(position: int, answer: Answer) -> None:
            answers[position] = answer
            if on_answer:
                on_answer(position, answer)

        packs, refused = pack_rows(rows, rows_per_job)
        for position, error in refused.items():
            report(position, Answer(error=error))
        window = asyncio.Semaphore(_JOBS_PER_CALL)

        async def work(pack: Pack) -> None:
            async with window:
                # A first half keeps its place, so a refusal of every row is reported early.
                while halves := await self._settle(pack, report):
                    pack, second = halves
                    tasks.create_task(work(second))

        try:
            async with asyncio.TaskGroup() as tasks:
                for pack in packs:
                    tasks.create_task(work(pack))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [answers[position] for position in range(len(rows))]

    async def run(self, job_input: Mapping[str, Any]) -> list[Any] | PodllmError:
        """Run one job as it is given, and return its output or its own error."""
        failures = 0
        while True:
            try:
                return await self._run_once(job_input)
            except JobFailed as failure:
                if not await self._may_retry(failures, failure.error):
                    return failure.error
            failures += 1

    async def stream(self, job_input: Mapping[str, Any], usage: Usage) -> AsyncGenerator[str, None]:
        """Yield one prompt's text as it comes, and keep `usage` current. Every error is raised."""
        streamed = {**job_input, "stream": True, "use_openai_format": False}
        failures, begun = 0, False
        while True:
            try:
                async with (
                    self._open(streamed) as job,
                    aclosing(text_pieces(job, usage, self._warn)) as pieces,
                ):
                    async for piece in pieces:
                        begun = True
                        yield piece
                return
            except JobFailed as failure:
                # A new job would not continue the text that the caller has read.
                if begun or not await self._may_retry(failures, failure.error):
                    raise failure.error from None
            failures += 1

    async def close(self) -> None:
        """Cancel the jobs that are still open."""
        await asyncio.gather(*(job.release() for job in self._jobs))
        await self._transport.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _settle(self, pack: Pack, report: _Report) -> list[Pack]:
        """Report every row, or return in halves those that are too much for one job."""
        while True:
            try:
                output = await self._run_once(pack.job_input())
            except JobFailed as failure:
                # It was too large or too slow, or one of its rows brings it down.
                if len(pack.rows) > 1 and (pack.failures or not worth_repeating(failure.error)):
                    return pack.halves()
                answers = [Answer(error=failure.error) for _ in pack.rows]
            else:
                answers = read_answers(output, len(pack.rows))
                self._warn(output[-1])
            retry = await self._may_retry(pack.failures, *(answer.error for answer in answers))
            left = []
            for row, answer in zip(pack.rows, answers, strict=True):
                if retry and worth_repeating(answer.error):
                    left.append(row)
                else:
                    report(row[0], answer)
            if not left:
                return []
            pack = replace(pack, rows=left, failures=pack.failures + 1)

    async def _run_once(self, job_input: Mapping[str, Any]) -> list[Any]:
        async with self._slots, self._open(job_input) as job:
            return await job.result()

    @asynccontextmanager
    async def _open(self, job_input: Mapping[str, Any]) -> AsyncIterator[Job]:
        try:
            body = encode({"input": job_input})
        except InvalidRequest as error:
            raise JobFailed(error) from None
        job = Job(self._transport, body)
        self._jobs.add(job)
        try:
            async with job:
                yield job
        finally:
            self._jobs.discard(job)

    async def _may_retry(self, failures: int, *errors: PodllmError | None) -> bool:
        """Pause before another try, if one is left and might cure any of these."""
        if not any(map(worth_repeating, errors)):
            return False
        if self._transport.target.socket_path:
            # A dying engine fails every job. This raises its cause, so that no row is blamed.
            await self._transport.fetch("GET", "/ping")
        if failures >= len(RETRY_PAUSES):
            return False
        await asyncio.sleep(RETRY_PAUSES[failures])
        return True

    def _warn(self, chunk: Mapping[str, Any]) -> None:
        for warning in chunk.get("warnings", ()):
            if warning not in self._warnings:
                self._warnings.add(warning)
                logger.warning("%s", warning)


def connect(endpoint: str, api_key: str | None = None) -> Connection:
    """A connection to an endpoint's id or URL. Nothing is sent yet."""
    return Connection(find_target(endpoint, api_key, os.environ))
