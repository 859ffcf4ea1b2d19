"""A job's life, from the queue to the worker to its expiry. All of it is in memory."""

import math
import time
import uuid
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from cachetools import FIFOCache

from podllm.endpoint.queue.limits import Limits
from podllm.endpoint.queue.record import RETRIABLE, JobRecord, Status
from podllm.errors import InvalidRequest, PodllmError, RateLimited, ServerError
from podllm.system.memory import release_memory_soon
from podllm.system.tasks import Notifier

_RECORD_BYTES = 2000  # About what a job costs apart from its JSON.
_SMALL_BODY = 1_000_000
_TAKE_BYTES = 20_000_000
"""A poll gets no more jobs once their inputs reach this, so the worker parses them in parts."""


class JobQueue:
    def __init__(self, limits: Limits, on_end: Callable[[JobRecord], None]) -> None:
        self.limits = limits
        self.jobs: dict[str, JobRecord] = {}
        self._held_bytes = 0
        self._arriving_bytes = 0
        self._inputs_for_retry = FIFOCache[str, bytes](limits.retry_bytes, getsizeof=len)
        self.waiting: OrderedDict[str, JobRecord] = OrderedDict()
        self.running: dict[str, JobRecord] = {}
        """By attempt id."""
        self.read: OrderedDict[str, JobRecord] = OrderedDict()
        """Those whose end has reached a client. They are kept only while there is room."""
        self.outcomes: Counter[Status] = Counter()
        self.retried = 0
        self.ready = False
        self.draining = False
        self.failure: PodllmError | None = None
        self._on_end = on_end
        self._to_stop: set[str] = set()
        self._work = Notifier()
        self._stops = Notifier()

    @contextmanager
    def receiving(self) -> Iterator[Callable[[int], None]]:
        """Yield a function that counts a body's bytes as they arrive, or raises `RateLimited`."""
        received = 0

        def count(size: int) -> None:
            nonlocal received
            received += size
            self._arriving_bytes += size
            self._check_room()
            # Only half, so that uploads which stall cannot keep small jobs out.
            if received > _SMALL_BODY and self._arriving_bytes > self.limits.held_bytes / 2:
                raise RateLimited("Too many large bodies are being uploaded at once.")

        try:
            yield count
        finally:
            self._arriving_bytes -= received
            release_memory_soon()

    def submit(self, job: JobRecord) -> None:
        self._check_room()
        self.jobs[job.id] = job
        self._count(job, _RECORD_BYTES + len(job.input) + len(job.headers))
        job.attempt_id = job.id
        self._enqueue(job)

    def retry(self, job: JobRecord) -> None:
        if job.status not in RETRIABLE:
            raise InvalidRequest(
                f"Only a FAILED or TIMED_OUT job can be retried, and this one is {job.status}."
            )
        if job.id not in self._inputs_for_retry:
            raise InvalidRequest(
                f"This job's input is no longer kept: only the newest "
                f"{self.limits.retry_bytes / 1e6:g} MB of failed jobs' inputs are. Send it again.",
                code=410,
            )
        self.read.pop(job.id, None)
        self._check_room()
        job.input = self._inputs_for_retry.pop(job.id)
        self._count(job, len(job.input))
        if job.status is Status.TIMED_OUT and job.taken_at is not None:
            # The worker may still be stopping the last try, whose uploads must not count now.
            job.attempt_id = f"{job.id}-{uuid.uuid4().hex[:8]}"
        self.take_chunks(job)
        self.retried += 1
        self._enqueue(job)

    def find(self, job_id: str) -> JobRecord:
        if job_id not in self.jobs:
            raise InvalidRequest(f"There is no job {job_id!r}; it may have expired.", code=404)
        return self.jobs[job_id]

    def remove(self, job: JobRecord) -> None:
        if self.jobs.pop(job.id, None):
            self._held_bytes -= job.counted_bytes
            self._inputs_for_retry.pop(job.id, None)
            self.read.pop(job.id, None)
            job.set_timer(math.inf)
            release_memory_soon()

    def mark_read(self, job: JobRecord) -> None:
        if job.has_ended() and job.id in self.jobs:
            self.read[job.id] = job
            job.changed.notify()

    def take_chunks(self, job: JobRecord) -> list[bytes]:
        """Remove and return the chunks that no client has read yet."""
        chunks, job.chunks = job.chunks, []
        self._count(job, -sum(map(len, chunks)))
        return chunks

    def cancel(self, job: JobRecord) -> None:
        if not job.has_ended():
            self._interrupt(job, Status.CANCELLED)

    def purge(self) -> int:
        purged = list(self.waiting.values())
        for job in purged:
            self.cancel(job)
        return len(purged)

    def fail_all(self, error: PodllmError) -> None:
        """Fail every open job, and every later one, with the first error given."""
        self.failure = self.failure or error
        for job in [*self.running.values(), *self.waiting.values()]:
            self._interrupt(job, Status.FAILED, self.failure)

    async def take(self, most: int, timeout: float) -> list[JobRecord]:
        await self._work.wait_until(lambda: self.waiting, timeout)
        taken: list[JobRecord] = []
        size = 0
        while self.waiting and len(taken) < most and size < _TAKE_BYTES:
            _, job = self.waiting.popitem(last=False)
            self._start(job)
            taken.append(job)
            size += len(job.input)
        return taken

    async def take_stops(self, timeout: float) -> list[str]:
        await self._stops.wait_until(lambda: self._to_stop, timeout)
        attempt_ids, self._to_stop = self._to_stop, set()
        return list(attempt_ids)

    def add_chunk(self, attempt_id: str, chunk: bytes) -> None:
        if job := self.running.get(attempt_id):
            job.chunks.append(chunk)
            self._count(job, len(chunk))
            job.changed.notify()
        else:
            self._ask_to_stop(attempt_id)  # The first request may have overtaken the job itself.

    def finish(self, attempt_id: str, output: bytes, error: str | None) -> None:
        if not (job := self.running.get(attempt_id)):
            return
        if error is None:
            job.output = output
            self._count(job, len(output))
        self._end(job, Status.COMPLETED if error is None else Status.FAILED, error)

    def _count(self, job: JobRecord, size: int) -> None:
        if job.id in self.jobs:
            job.counted_bytes += size
            self._held_bytes += size

    def _check_room(self) -> None:
        if len(self.waiting) >= self.limits.queued_jobs:
            raise RateLimited(f"The queue is full: {len(self.waiting):,} jobs are waiting.")
        while self._held_bytes + self._arriving_bytes >= self.limits.held_bytes:
            if not self.read:
                raise RateLimited(
                    f"Open jobs and unread results fill the {self.limits.held_bytes / 1e6:g} MB "
                    "set aside for them. Room returns as results are read or expire.",
                    retry_after=10,
                )
            self.remove(next(iter(self.read.values())))

    def _enqueue(self, job: JobRecord) -> None:
        job.status, job.queued_at = Status.IN_QUEUE, time.monotonic()
        job.taken_at = job.ended_at = job.error = None
        if self.failure:
            self._end(job, Status.FAILED, self.failure.text())
            return
        self.waiting[job.id] = job
        job.set_timer(job.ttl, self._time_out, job, "ttl", job.ttl)
        self._work.notify()

    def _start(self, job: JobRecord) -> None:
        job.status, job.taken_at = Status.IN_PROGRESS, time.monotonic()
        self.running[job.attempt_id] = job
        timeout = job.execution_timeout
        if job.taken_at + timeout < job.queued_at + job.ttl:
            job.set_timer(timeout, self._time_out, job, "executionTimeout", timeout)

    def _time_out(self, job: JobRecord, policy: str, seconds: float) -> None:
        message = f"The job outlasted its policy.{policy} of {seconds * 1000:.0f} ms."
        self._interrupt(job, Status.TIMED_OUT, ServerError(message, f"policy.{policy}", 504))

    def _interrupt(self, job: JobRecord, status: Status, error: PodllmError | None = None) -> None:
        if job.status is Status.IN_PROGRESS:
            self._ask_to_stop(job.attempt_id)
        self._end(job, status, error.text() if error else None)

    def _ask_to_stop(self, attempt_id: str) -> None:
        self._to_stop.add(attempt_id)
        self._stops.notify()

    def _end(self, job: JobRecord, status: Status, error: str | None) -> None:
        self.waiting.pop(job.id, None)
        self.running.pop(job.attempt_id, None)
        job.status, job.error, job.ended_at = status, error, time.monotonic()
        self._count(job, -len(job.input))
        if status in RETRIABLE:
            with suppress(ValueError):  # It alone is over the limit.
                self._inputs_for_retry[job.id] = job.input
        else:
            self._count(job, -len(job.headers))
            job.headers = b""
        job.input = b""
        self.outcomes[status] += 1
        job.set_timer(job.retention, self.remove, job)
        job.changed.notify()
        self._on_end(job)
        release_memory_soon()
