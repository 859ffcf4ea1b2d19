"""The job loop: take jobs until told to stop or the engine breaks, then end each one held."""

import asyncio
import logging
from asyncio import Future
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from podllm.config import Settings
from podllm.errors import ServerError, StartupError
from podllm.jobs.room import Room
from podllm.jobs.service import MAX_CHUNK_BYTES, Handler, Service
from podllm.system.processes import replace_dead_children
from podllm.system.signals import stop_requests
from podllm.worker.heartbeat import Heartbeat
from podllm.worker.held_jobs import HeldJobs
from podllm.worker.intake import Intake
from podllm.worker.protocol import QueueClient
from podllm.worker.runpod_queue import RunPodQueue

log = logging.getLogger(__name__)

ANSWER_SECONDS = 300.0
"""How long a worker that could not start answers jobs with the cause."""
POLL_LINGER = 5.0
"""Seconds that an open poll gets at shutdown. Longer would only draw jobs to a leaving worker."""

_LOCAL_POLL_LINGER = 0.1
# Seconds left for the last uploads.
_UPLOADS_AT_SHUTDOWN, _UPLOADS_WHEN_BROKEN = 4.0, 10.0


async def work(
    queue: RunPodQueue,
    service: Service,
    settings: Settings,
    on_stop: Callable[[], None] = lambda: None,
) -> None:
    """Answer jobs until SIGTERM or SIGINT. Raises `ServerError` if the engine or loop breaks."""
    slots, limit = settings.max_concurrency, settings.max_result_bytes
    with stop_requests() as (stop, hurry):
        taking = _taking_jobs(queue, service.reply, service.room, slots, limit)
        async with taking as (intake, jobs, tasks):
            broken = asyncio.ensure_future(service.wait_broken())
            try:
                await _first_of(stop, broken, *tasks)
                if not broken.done():
                    on_stop()
                    await _shut_down(intake, jobs, settings.shutdown_grace, hurry, broken)
                if broken.done():
                    intake.task.cancel()  # A job that came now could only fail.
                    jobs.fail_all(broken.result())
                    await jobs.wait_empty(_UPLOADS_WHEN_BROKEN)
                    raise broken.result()
            finally:
                broken.cancel()


async def answer_with_error(queue: RunPodQueue, error: StartupError, handler: Handler) -> None:
    """Fail jobs with the cause of a failed start, too slowly to drain a shared queue."""
    log.error("Jobs are answered with this error for %g s: %s", ANSWER_SECONDS, error.message)
    with stop_requests() as (stop, hurry):
        slowly = _taking_jobs(queue, handler, Room(1), 1, MAX_CHUNK_BYTES, pause=1)
        async with slowly as (intake, jobs, tasks):
            await _first_of(stop, *tasks, seconds=ANSWER_SECONDS)
            await _shut_down(intake, jobs, POLL_LINGER, hurry)


@asynccontextmanager
async def _taking_jobs(
    queue: RunPodQueue,
    handler: Handler,
    room: Room,
    slots: int | None,
    max_result_bytes: int,
    pause: float = 0,
) -> AsyncIterator[tuple[Intake, HeldJobs, list[asyncio.Task[None]]]]:
    """Take and answer jobs while the block runs. It must end if one of the yielded tasks does."""
    async with AsyncExitStack() as undo:
        heartbeat = Heartbeat(queue.ping) if queue.ping else None
        if heartbeat:
            undo.callback(heartbeat.close)
        client = QueueClient(queue)
        undo.push_async_callback(client.close)
        jobs = HeldJobs(handler, room, client, heartbeat, slots, max_result_bytes)
        undo.push_async_callback(jobs.cancel_all)
        intake = Intake(jobs, slots, pause)
        tasks = [intake.task]
        tasks += map(asyncio.create_task, (jobs.poll_for_stops(), replace_dead_children()))
        for task in tasks:
            undo.callback(task.cancel)
        yield intake, jobs, tasks
        for task in tasks:
            if task.done() and not task.cancelled() and (error := task.exception()):
                log.error("A task of the job loop failed.", exc_info=error)
                raise ServerError(f"The job loop met an unexpected {type(error).__name__}.")


async def _shut_down(
    intake: Intake, jobs: HeldJobs, grace: float, hurry: Future[None], *broken: Future[Any]
) -> None:
    """Take no more jobs, and give those held `grace` seconds. Returns early once `broken`."""

    async def drain() -> None:
        linger = _LOCAL_POLL_LINGER if jobs.client.is_local else POLL_LINGER
        await _first_of(intake.task, seconds=linger)  # An open poll may be carrying jobs.
        intake.task.cancel()
        await jobs.wait_empty()

    intake.close()
    log.info("Shutting down with %d jobs running.", len(jobs))
    drained = asyncio.create_task(drain())
    await _first_of(drained, hurry, *broken, seconds=grace)
    if not any(future.done() for future in broken):
        if hurry.done():
            intake.task.cancel()
        jobs.fail_all(ServerError("The worker shut down before the job ended. Retry.", code=503))
        await _first_of(drained, *broken, seconds=_UPLOADS_AT_SHUTDOWN)
    drained.cancel()


async def _first_of(*futures: Future[Any], seconds: float | None = None) -> None:
    await asyncio.wait(futures, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
