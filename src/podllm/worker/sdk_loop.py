"""`JOB_LOOP=sdk`: the same handler under `runpod.serverless.start`."""

import asyncio
import json
import os
import signal
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from podllm.config import Settings
from podllm.config.settings import FIXED_CONCURRENCY
from podllm.errors import ServerError
from podllm.jobs.service import Job, Service
from podllm.system.event_loop import new_event_loop, run_to_end
from podllm.system.processes import replace_dead_children
from podllm.system.signals import Interruption, interrupted_by
from podllm.worker import sdk
from podllm.worker.job_run import JobRun

T = TypeVar("T")

_UPLOADS_WHEN_BROKEN = 3.0
_END = object()


class _Leave(Interruption, SystemExit):
    """`SystemExit` is the one kind of exception that passes through the SDK's event loop."""


def work_under_sdk(
    service: Service, settings: Settings, *, on_ready: Callable[[], None] = lambda: None
) -> None:
    """Answer jobs until SIGTERM or SIGINT. Raises `ServerError` when the engine breaks."""
    sdk.disable_fitness_checks()  # `FitnessChecks` has run them.
    import runpod

    # At DEBUG, which is its default, the SDK logs every answer.
    levels = {"WARNING": "WARN", "DEBUG": "DEBUG" if settings.enable_log_requests else "INFO"}
    runpod.RunPodLogger().set_level(levels.get(settings.log_level, settings.log_level))

    bridge = _Bridge(service, settings.max_result_bytes)
    bridge.call(service.start()).result()
    try:
        broken = bridge.call(bridge.watch())
        bridge.call(replace_dead_children())
        sdk.end_heartbeat_with_worker()
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # It may come after the SDK has returned.
        on_ready()
        with suppress(_Leave), interrupted_by(signal.SIGUSR1, cause=_Leave):
            runpod.serverless.start(
                {
                    "handler": bridge.handler,
                    "return_aggregate_stream": True,
                    "concurrency_modifier": lambda _: settings.max_concurrency or FIXED_CONCURRENCY,
                }
            )
        broken.cancel()
        if bridge.cause:
            raise bridge.cause
    finally:
        bridge.call(service.stop()).result()


class _Outbox(asyncio.Queue[Any]):
    """Stands in for the queue's client, and hands a job's uploads to the SDK's handler."""

    run: JobRun

    async def send_chunk(self, job_id: str, body: bytes, *, may_repeat: bool) -> None:
        """Return once the SDK has uploaded the chunk, so that a backlog merges meanwhile."""
        if self.run.streamed:
            chunk = json.loads(body)["output"]
            # The SDK would take a failed stream's last chunk, if an object, for the job's error.
            if not (self.run.error and isinstance(chunk, dict)):
                self.put_nowait(chunk)
                await self.join()

    async def send_result(self, job_id: str, body: bytes, *, has_stream: bool) -> None:
        """Pass on the error, or else the chunks not yet sent. The SDK makes a result of them."""
        result = json.loads(body)
        rest = [result] if "error" in result else [] if self.run.streamed else result["output"]
        for chunk in (*rest, _END):
            self.put_nowait(chunk)


class _Bridge:
    """The SDK makes its own event loop and has no start-up hook, so the service has a thread."""

    def __init__(self, service: Service, max_result_bytes: int) -> None:
        self.cause: ServerError | None = None
        self._service = service
        self._max_bytes = max_result_bytes
        self._runs: set[JobRun] = set()
        self._loop = new_event_loop()
        forever = self._loop, asyncio.Event().wait()
        threading.Thread(target=run_to_end, args=forever, name="service", daemon=True).start()

    def call(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    async def watch(self) -> None:
        """Once the engine breaks, fail its jobs and leave the SDK's loop."""
        self.cause = await self._service.wait_broken()
        os.kill(os.getpid(), signal.SIGTERM)
        for run in self._runs:
            run.fail(self.cause)
        await asyncio.sleep(_UPLOADS_WHEN_BROKEN)
        os.kill(os.getpid(), signal.SIGUSR1)  # The SDK would wait for its long polls.

    async def handler(self, job: Job) -> AsyncGenerator[Any, None]:
        """Yield a job's chunks, on the SDK's loop."""
        outbox, task = _Outbox(), asyncio.current_task()
        answering = self.call(self._answer(job, outbox))
        # The SDK never closes this generator when it cancels a job during an upload.
        assert task
        task.add_done_callback(lambda _: answering.cancel())
        while (chunk := await asyncio.wrap_future(self.call(outbox.get()))) is not _END:
            yield chunk
            self._loop.call_soon_threadsafe(outbox.task_done)

    async def _answer(self, job: Job, outbox: _Outbox) -> None:
        outbox.run = run = JobRun(job["id"], self._service.reply(job), outbox, self._max_bytes)
        self._runs.add(run)
        if self.cause:
            run.fail(self.cause)
        try:
            await asyncio.wait([run.task])
        finally:
            self._runs.remove(run)
            run.stop()
