"""Decides when to ask the queue for jobs, and for how many."""

import asyncio
import logging
import math
import time
from collections import deque

from podllm.config.settings import FIXED_CONCURRENCY
from podllm.system.retries import Backoff, CallFailed
from podllm.worker.held_jobs import HeldJobs
from podllm.worker.protocol import EMPTY_POLL_SECONDS

log = logging.getLogger(__name__)

MOST_UNSENT_BYTES = 200_000_000
_MOST_IN_A_POLL = 128  # Its reply is read whole, and each job may be megabytes.
_LONGEST_ROUND_TRIP = 1.0


class Intake:
    """Keeps one poll open, as RunPod's SDK does, for as many jobs as there is room for.

    With `slots`, that many are held. Without, the engine decides.
    """

    def __init__(self, jobs: HeldJobs, slots: int | None, pause: float, linger: float) -> None:
        self._jobs = jobs
        self._slots = slots
        self._pause_after_job = pause
        self._linger = linger
        self._poll: asyncio.Task[float] | None = None
        self._poll_seconds: deque[float] = deque(maxlen=8)
        self._backoff = Backoff()
        self._changed = asyncio.Event()
        jobs.on_release = jobs.room.on_change = self._changed.set
        self._opener = asyncio.create_task(self._open_polls())

    def close(self) -> None:
        """Open no more polls."""
        self._opener.cancel()

    async def wait_closed(self) -> None:
        """Give the open poll, which may be carrying jobs, `linger` seconds to return."""
        if self._poll:
            await asyncio.wait([self._poll], timeout=self._linger)
        self.abort()

    def abort(self) -> None:
        self.close()
        if self._poll:
            self._poll.cancel()

    async def _open_polls(self) -> None:
        while True:
            while (count := self._free()) <= 0:
                self._changed.clear()
                await self._changed.wait()
            self._poll = asyncio.create_task(self._take(count))
            await asyncio.sleep(await asyncio.shield(self._poll))

    def _free(self) -> int:
        if self._slots:
            return self._slots - len(self._jobs)
        room = self._jobs.room
        # Jobs that are uploading, or held up on their way in, take memory and no room.
        most_outside = max(room.batch_size, FIXED_CONCURRENCY) + math.ceil(2 * room.prefetch_count)
        free = min(room.free(), _MOST_IN_A_POLL, most_outside - (len(self._jobs) - room.jobs))
        return free if free > 0 and self._jobs.unsent_bytes() < MOST_UNSENT_BYTES else 0

    async def _take(self, count: int) -> float:
        """Poll once and start the jobs. Return the seconds to pause before the next poll."""
        began = time.monotonic()
        try:
            jobs = await self._jobs.client.take(count, busy=bool(self._jobs))
        except CallFailed as failure:
            pause = self._backoff.after(failure)
            log.warning("Asking for jobs failed (%s); next try in %.1f s.", failure, pause)
            return pause
        self._backoff.reset()
        seconds = time.monotonic() - began
        if not jobs:
            return EMPTY_POLL_SECONDS - seconds
        # The quickest is the one that waited least for a job to be sent.
        self._poll_seconds.append(seconds)
        self._jobs.room.round_trip = min(*self._poll_seconds, _LONGEST_ROUND_TRIP)
        for job in jobs:
            self._jobs.start(job)
        return self._pause_after_job
