"""Gets work done on an endpoint, local or remote: splitting, retrying and cancelling its jobs.

A row's own error is returned. Any other (a dead engine, a wrong key, a failed start) is raised.
"""

import asyncio
import logging
import os
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace
from typing import Any, Self

from podllm.client.job import Job, JobFailed, text_pieces, worth_repeating
from podllm.client.lookup import resolve
from podllm.client.packing import ROWS_PER_JOB, Pack, encode, pack_rows
from podllm.client.results import Answer, Usage
from podllm.client.schema import Schema
from podllm.client.target import Target
from podllm.client.transport import BUSY_PATIENCE, Transport
from podllm.errors import InvalidRequest, PodllmError, RateLimited
from podllm.system.retries import Backoff, CallFailed
from podllm.system.tasks import task_group

logger = logging.getLogger(__name__)

RETRY_PAUSES: tuple[float, ...] = (0.5, 1, 2)
"""Seconds before each new try after a `server_error`."""
# Leaves other calls their turn.
_JOBS_PER_CALL = 64
# Each open job holds a socket, and a process may often have just 1,024.
_OPEN_JOBS = 512
# A longer wait means a quota that is used up, which the caller should hear of.
_LONGEST_RETRY_AFTER = 60

Report = Callable[[int, Answer], None]
"""Hears of each answer as it comes, with its position, and may raise to end the call."""


class Connection:
    """Runs jobs on one endpoint. It belongs to the event loop that first uses it."""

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
        on_answer: Report = lambda *_: None,
        schema: Schema | None = None,
    ) -> list[Answer]:
        """Answer native job inputs of one prompt or conversation each, in order."""
        answers: dict[int, Answer] = {}

        def report(position: int, answer: Answer) -> None:
            answers[position] = schema.parse(answer) if schema else answer
            on_answer(position, answers[position])

        packs, refused = pack_rows(rows, rows_per_job, schema)
        for position, error in refused.items():
            report(position, Answer(error=error))
        await self.send(packs, report)
        return [answers[position] for position in range(len(rows))]

    async def send(self, packs: Iterable[Pack], report: Report) -> None:
        """Run a bounded number of packs at once, earliest first, until every row is reported."""
        window = asyncio.Semaphore(_JOBS_PER_CALL)

        async def start(pack: Pack) -> None:
            await window.acquire()
            tasks.create_task(work(pack))

        async def work(pack: Pack) -> None:
            # A first half keeps its place, so a refusal of every row is reported early.
            while left := await self._attempt(pack, report):
                pack = left[0]
                for second_half in left[1:]:
                    tasks.create_task(start(second_half))
            window.release()

        async with task_group() as tasks:
            for pack in packs:
                await start(pack)

    async def run(self, job_input: Mapping[str, Any]) -> list[Any] | PodllmError:
        """Run one job as it is given, and return its output or its own error."""
        answers: dict[int, Answer] = {}
        pack = Pack(lambda _: job_input, lambda output, _: [Answer(output)], [(0, None)])
        await self.send([pack], answers.__setitem__)
        return answers[0].error or answers[0].choices

    async def stream(self, job_input: Mapping[str, Any], usage: Usage) -> AsyncGenerator[str, None]:
        """Yield one prompt's text as it comes, and keep `usage` current. Every error is raised."""
        streamed = {**job_input, "stream": True, "use_openai_format": False}
        has_begun, failures, backoff = False, 0, Backoff()
        while True:
            try:
                async with (
                    self._open(streamed) as job,
                    aclosing(text_pieces(job, usage, self._warn)) as pieces,
                ):
                    async for piece in pieces:
                        has_begun = True
                        yield piece
                return
            except JobFailed as failure:
                # A new job would not continue text that has been read.
                if not has_begun and await self._wait_out(failure.error, backoff):
                    continue
                if has_begun or not await self._may_retry(failures, failure.error):
                    raise failure.error from None
            await asyncio.sleep(RETRY_PAUSES[failures])
            failures += 1

    async def close(self) -> None:
        """Cancel the jobs that are still open."""
        try:
            await asyncio.gather(*(job.release() for job in self._jobs))
        finally:
            await self._transport.close()

    def report_uncancelled(self) -> None:
        """For a caller who cannot wait for `close`: log the jobs that are not yet cancelled."""
        self._transport.cancels.report()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _attempt(self, pack: Pack, report: Report) -> list[Pack]:
        """Run a pack's job once. Report the rows that are settled, and return packs of the rest."""
        rows = pack.rows
        try:
            output = await self._result(pack.job_input())
        except JobFailed as failure:
            # It was too large or too slow, or a row brings it down. No row causes a 404 or 429.
            is_lasting = pack.failures or not worth_repeating(failure.error)
            if (middle := len(rows) // 2) and is_lasting and failure.error.code not in (404, 429):
                return [replace(pack, rows=rows[:middle]), replace(pack, rows=rows[middle:])]
            answers = [Answer(error=failure.error) for _ in rows]
        else:
            answers = pack.read(output, len(rows))
            if output and isinstance(output[-1], dict):
                self._warn(output[-1])
        retry = await self._may_retry(pack.failures, *(answer.error for answer in answers))
        left = []
        for row, answer in zip(rows, answers, strict=True):
            if retry and worth_repeating(answer.error):
                left.append(row)
            else:
                report(row[0], answer)
        if not left:
            return []
        await asyncio.sleep(RETRY_PAUSES[pack.failures])
        return [replace(pack, rows=left, failures=pack.failures + 1)]

    async def _result(self, job_input: Mapping[str, Any]) -> list[Any]:
        """Run a job, and again whenever a worker's rate limit asks for that."""
        backoff = Backoff()
        while True:
            try:
                async with self._slots, self._open(job_input) as job:
                    return await job.result()
            except JobFailed as failure:
                if not await self._wait_out(failure.error, backoff):
                    raise

    async def _wait_out(self, error: PodllmError, backoff: Backoff) -> bool:
        """Pause as a rate limit asks. Return False for other errors, and when patience ends."""
        if not isinstance(error, RateLimited) or error.retry_after > _LONGEST_RETRY_AFTER:
            return False
        try:
            pause = backoff.after(CallFailed(error.message, error.retry_after, BUSY_PATIENCE))
        except CallFailed:
            return False
        self._warn({"warnings": ["The worker limits its rate, so jobs wait and are sent again."]})
        await asyncio.sleep(pause)
        return True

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
        """Whether another try is left, and might cure any of these."""
        if not any(map(worth_repeating, errors)):
            return False
        if self._transport.target.socket_path:
            # A dying engine fails every job. This raises its cause, so that no row is blamed.
            await self._transport.fetch("GET", "/ping")
        return failures < len(RETRY_PAUSES)

    def _warn(self, chunk: Mapping[str, Any]) -> None:
        for warning in chunk.get("warnings", ()):
            if warning not in self._warnings:
                self._warnings.add(warning)
                logger.warning("%s", warning)


def connect(
    endpoint: str, api_key: str | None = None, environ: Mapping[str, str] = os.environ
) -> Connection:
    """Make a connection to an endpoint's name, id or URL. Only a name makes a call."""
    return Connection(resolve(endpoint, api_key, environ))
