"""The jobs that a worker holds, from taken to delivered."""

import asyncio
import logging
import time
from collections.abc import Callable

from cachetools import FIFOCache, TTLCache

from podllm.errors import PodllmError
from podllm.jobs.room import Room, current_reservation
from podllm.jobs.service import Handler, Job
from podllm.system.freezes import wait_unless_frozen
from podllm.system.retries import with_retries
from podllm.system.tasks import task_group
from podllm.worker.heartbeat import Heartbeat
from podllm.worker.job_run import JobRun
from podllm.worker.protocol import EMPTY_POLL_SECONDS, QueueClient

log = logging.getLogger(__name__)

_REMEMBERED = 1024
_EARLY_STOP_SECONDS = 10


class HeldJobs:
    """Starts, stops and fails the jobs that a worker has taken."""

    def __init__(
        self,
        handler: Handler,
        room: Room,
        client: QueueClient,
        heartbeat: Heartbeat | None,
        slots: int | None,
        max_result_bytes: int,
    ) -> None:
        self.on_release: Callable[[], None] = lambda: None
        self._handler = handler
        self.room = room
        self.client = client
        self._heartbeat = heartbeat
        # After a freeze two polls are open, and together they may bring more jobs than fit.
        self._slots = asyncio.Semaphore(slots) if slots else None
        self._max_result_bytes = max_result_bytes
        self._runs: dict[str, JobRun] = {}
        self._released = FIFOCache[str, bool](_REMEMBERED)
        self._early_stops = TTLCache[str, bool](_REMEMBERED, _EARLY_STOP_SECONDS)
        self._failure: PodllmError | None = None

    def __len__(self) -> int:
        return len(self._runs)

    def unsent_bytes(self) -> int:
        """The size of the finished answers that the queue has yet to accept."""
        return sum(run.result_bytes for run in self._runs.values() if not run.answering)

    def start(self, job: Job) -> None:
        job_id = job["id"]
        if earlier := self._runs.get(job_id):
            if earlier.answering:
                log.warning("The queue gave job %s twice; it runs once.", job_id)
                return
            earlier.stop()  # The platform has seen its end, and this is a retry under the same id.
        current_reservation.set(reservation := self.room.reserve())  # The task inherits it.
        run = JobRun(job_id, self._handler(job), self.client, self._max_result_bytes, self._slots)
        self._runs[job_id] = run
        self._update_heartbeat()
        run.on_answered = lambda: self.room.release(reservation)
        run.task.add_done_callback(lambda _: self._release(run))
        if self._early_stops.pop(job_id, False):
            run.stop()
        elif self._failure:
            run.fail(self._failure)

    def fail_all(self, error: PodllmError) -> None:
        """Fail the jobs that are being answered, and any that an open poll still brings."""
        self._failure = error
        for run in self._runs.values():
            run.fail(error)

    async def wait_empty(self, seconds: float | None = None) -> None:
        if self._runs:
            await asyncio.wait([run.task for run in self._runs.values()], timeout=seconds)

    async def cancel_all(self) -> None:
        for run in self._runs.values():
            run.task.cancel()
        await self.wait_empty(1)

    async def poll_for_stops(self) -> None:
        """Stop the jobs that the platform cancels or times out. Runs until cancelled."""
        if not self.client.has_stop_channel:
            log.warning("This queue's URL has no /job-take/, so cancelled jobs run to their end.")
            await asyncio.Event().wait()
        async with task_group() as polls:
            while True:
                await wait_unless_frozen(polls.create_task(self._take_stops()))

    async def _take_stops(self) -> None:
        began = time.monotonic()
        job_ids = await with_retries(self.client.jobs_to_stop, log_as="Asking for cancelled jobs")
        if not sum(self._stop(job_id) for job_id in job_ids):
            await asyncio.sleep(began + EMPTY_POLL_SECONDS - time.monotonic())

    def _stop(self, job_id: str) -> bool:
        if run := self._runs.get(job_id):
            run.stop()
        elif job_id not in self._released:
            self._early_stops[job_id] = True  # A stop can overtake the poll that carries its job.
        return run is not None

    def _release(self, run: JobRun) -> None:
        if self._runs.get(run.id) is run:
            del self._runs[run.id]
            self._released[run.id] = True
            self._update_heartbeat()
            self.on_release()

    def _update_heartbeat(self) -> None:
        if self._heartbeat:
            self._heartbeat.set_jobs(self._runs)
