"""Decides when to ask the queue for jobs, and for how many."""

import asyncio
import logging
import math
import time
from collections import deque

from podllm.config.settings import FIXED_CONCURRENCY
from podllm.system.freezes import wait_unless_frozen
from podllm.system.retries import Backoff, CallFailed
from podllm.system.tasks import task_group
from podllm.worker.heartbeat import MOST_JOBS
from podllm.worker.held_jobs import HeldJobs
from podllm.worker.protocol import EMPTY_POLL_SECONDS

log = logging.getLogger(__name__)

MOST_UNSENT_BYTES = 200_000_000
_MOST_IN_A_POLL = 128  # Its reply is read whole, and each job may be megabytes.
_LONGEST_ROUND_TRIP = 1.0


class Intake:
    """Keeps one poll open, as RunPod's SDK does, for as many jobs as there is room for.

    With `slots`, that many are held. Without, the engine decides. A poll that was open in a freeze
    may be dead or may yet bring jobs, so it is left open beside a new one.
    """

    def __init__(self, jobs: HeldJobs, slots: int | None, pause: float) -> None:
        self._jobs = jobs
        self._slots = slots
        self._pause_after_job = pause
        self._most_held = math.inf if jobs.client.is_local else MOST_JOBS
        self._was_capped = False
        self._asked: list[int] = []
        """How many jobs each open poll may bring."""
        self._poll_seconds: deque[float] = deque(maxlen=8)
        self._backoff = Backoff()
        self._changed = asyncio.Event()
        jobs.on_release = jobs.room.on_change = self._changed.set
        self._closed = asyncio.Event()
        self.task = asyncio.create_task(self._poll_until_closed())
        """Ends once it is closed and its polls have returned. Cancel it to abandon them."""

    def close(self) -> None:
        """Open no more polls."""
        self._closed.set()

    async def _poll_until_closed(self) -> None:
        async with task_group() as polls:
            opener = polls.create_task(self._open_polls(polls))
            await self._closed.wait()
            opener.cancel()

    async def _open_polls(self, polls: asyncio.TaskGroup) -> None:
        while True:
            while (count := self._free()) <= 0:
                self._changed.clear()
                await self._changed.wait()
            await wait_unless_frozen(poll := polls.create_task(self._take(count)))
            await asyncio.sleep(poll.result() if poll.done() else 0)

    def _free(self) -> int:
        if self._slots:
            return self._slots - len(self._jobs)
        room = self._jobs.room
        # Jobs that are uploading, or held up on their way in, take memory and no room.
        most_outside = max(room.batch_size, FIXED_CONCURRENCY) + math.ceil(2 * room.prefetch_count)
        free = min(room.free(), _MOST_IN_A_POLL, most_outside - (len(self._jobs) - room.jobs))
        if free <= 0 or self._jobs.unsent_bytes() >= MOST_UNSENT_BYTES:
            return 0
        if len(self._jobs) >= self._most_held and not self._was_capped:
            self._was_capped = True
            log.info(
                "The engine has room for more, but the worker stops at %d jobs, the most that "
                "RunPod is known to accept in a heartbeat. MAX_CONCURRENCY overrides this.",
                MOST_JOBS,
            )
        return int(min(free, self._most_held - len(self._jobs) - max(self._asked, default=0)))

    async def _take(self, count: int) -> float:
        """Poll once and start the jobs. Return the seconds to pause before the next poll."""
        began = time.monotonic()
        self._asked.append(count)
        try:
            jobs = await self._jobs.client.take(count, busy=bool(self._jobs))
        except CallFailed as failure:
            pause = self._backoff.after(failure)
            log.warning("Asking for jobs failed (%s); next try in %.1f s.", failure, pause)
            return pause
        finally:
            self._asked.remove(count)
            self._changed.set()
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
