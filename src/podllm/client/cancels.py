"""Cancels jobs, and names the jobs that may still be running at a cost."""

import asyncio
import logging
import shlex
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from podllm.client import rate_limits
from podllm.client.target import Target
from podllm.errors import PodllmError

logger = logging.getLogger(__name__)

PATIENCE = 30.0
"""Seconds in which no cancel got through, after which the rest are given up."""
WORKER_HEADER = "X-Runpod-Worker-Id"


@dataclass(eq=False)
class JobAddress:
    """Both are known once the job's submission has been answered."""

    id: str | None = None
    worker: str | None = None
    """Behind a load balancer, the only worker that knows the job."""


class Cancels:
    """The cancels under way on one endpoint."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._running: set[asyncio.Task[None]] = set()
        self._uncancelled: set[JobAddress] = set()
        self._last_success = 0.0

    def start(
        self, job: JobAddress, cancel: Callable[[], Coroutine[Any, Any, None]], is_paced: bool
    ) -> asyncio.Task[None]:
        if not self._running:
            self._last_success = time.monotonic()
        self._uncancelled.add(job)
        task = asyncio.create_task(self._cancel_with_deadline(job, cancel))
        self._running.add(task)
        task.add_done_callback(self._on_done)
        if is_paced and len(self._running) == rate_limits.CANCEL.calls:
            asyncio.get_running_loop().call_later(rate_limits.WINDOW / 10, self._explain_wait)
        return task

    async def finish(self) -> None:
        if self._running:
            await asyncio.wait(self._running)

    def report(self) -> None:
        """Log the jobs that are not cancelled, once, with commands that cancel them."""
        left, self._uncancelled = list(self._uncancelled), set()
        if not left or self._target.socket_path:  # A local engine's jobs end with it.
            return
        known = sorted((job.worker or "", job.id) for job in left if job.id)
        lines = [f"Jobs that could not be cancelled, and may still be running: {len(left)}."]
        for worker, jobs in groupby(known, lambda job: job[0]):
            header = f" -H {shlex.quote(f'{WORKER_HEADER}: strict {worker}')}" if worker else ""
            lines.append(
                f"for id in {shlex.join(job_id for _, job_id in jobs)}; do curl -X POST{header} "
                f'-H "Authorization: Bearer ${self._target.key_variable}" '
                f"{shlex.quote(self._target.url)}/cancel/$id; sleep 0.1; done"
            )
        if known:
            lines[0] += " To cancel them:"
        if unknown := len(left) - len(known):
            lines.append(
                f"The endpoint never sent the ids of {unknown}. Look for them in its queue."
            )
        logger.warning("%s", "\n".join(lines))

    async def _cancel_with_deadline(
        self, job: JobAddress, cancel: Callable[[], Coroutine[Any, Any, None]]
    ) -> None:
        attempt = asyncio.create_task(cancel())
        try:
            while not attempt.done():
                if (seconds := self._last_success + PATIENCE - time.monotonic()) <= 0:
                    return
                await asyncio.wait([attempt], timeout=seconds)
            attempt.result()
        except PodllmError:
            return
        finally:
            attempt.cancel()
        self._uncancelled.discard(job)
        self._last_success = time.monotonic()

    def _on_done(self, task: asyncio.Task[None]) -> None:
        self._running.discard(task)
        if not self._running:
            self.report()

    def _explain_wait(self) -> None:
        if self._running:
            logger.warning(
                "%d jobs are still to be cancelled, and RunPod takes %d cancels in %g s. "
                "If you break this off, the rest are listed.",
                *(len(self._running), rate_limits.CANCEL.calls, rate_limits.WINDOW),
            )
