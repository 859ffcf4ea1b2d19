"""The job loop: take jobs until told to stop or the engine breaks, then end each one held."""

import asyncio
import logging
import signal
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from typing import Any

from podllm.config import Settings
from podllm.errors import ServerError, StartupError
from podllm.service import MAX_CHUNK_BYTES, Handler, Service
from podllm.worker.heartbeat import Heartbeat
from podllm.worker.held_jobs import HeldJobs
from podllm.worker.intake import Intake
from podllm.worker.protocol import Connection, RunPodQueue

log = logging.getLogger(__name__)

ANSWER_SECONDS = 300.0
"""How long a worker that could not start tells its callers why."""

# Seconds that an open poll gets at shutdown. Longer would only draw jobs to a leaving worker.
_POLL_LINGER, _LOCAL_POLL_LINGER = 5.0, 0.1
# Seconds left for the last uploads.
_UPLOADS_AT_SHUTDOWN, _UPLOADS_WHEN_BROKEN = 4.0, 10.0


async def work(queue: RunPodQueue, service: Service, settings: Settings) -> None:
    """Answer jobs until SIGTERM or SIGINT. Raises `ServerError` when the engine breaks."""
    slots, limit = settings.max_concurrency, settings.max_result_bytes
    with _stop_signals() as (stop, hurry):
        async with _attached(queue, service.reply, slots, limit) as (intake, jobs):
            broken = asyncio.ensure_future(service.wait_broken())
            try:
                await _first_of(stop, broken)
                if not broken.done():
                    log.info("Shutting down with %d jobs running.", len(jobs))
                    await _drain(queue, intake, jobs, settings.shutdown_grace, broken, hurry)
                if broken.done():
                    intake.abandon()  # A job that came now could only fail.
                    jobs.fail_all(broken.result())
                    await jobs.wait_empty(_UPLOADS_WHEN_BROKEN)
                    raise broken.result()
                jobs.fail_all(
                    ServerError("The worker was shut down before the job ended. Retry.", code=503)
                )
                await jobs.wait_empty(_UPLOADS_AT_SHUTDOWN)
            finally:
                broken.cancel()


async def answer_with_error(queue: RunPodQueue, error: StartupError, handler: Handler) -> None:
    """Fail jobs with the cause of a failed start, too slowly to drain a shared queue."""
    log.error("Jobs are answered with this error for %g s: %s", ANSWER_SECONDS, error.message)
    with _stop_signals() as (stop, hurry):
        async with _attached(queue, handler, 1, MAX_CHUNK_BYTES, rest=1) as (intake, jobs):
            await _first_of(stop, seconds=ANSWER_SECONDS)
            await _drain(queue, intake, jobs, _POLL_LINGER + _UPLOADS_AT_SHUTDOWN, hurry)


@asynccontextmanager
async def _attached(
    queue: RunPodQueue, handler: Handler, slots: int, max_result_bytes: int, rest: float = 0
) -> AsyncIterator[tuple[Intake, HeldJobs]]:
    """Jobs are taken and answered while the block runs."""
    async with AsyncExitStack() as undo:
        heartbeat = Heartbeat(queue.ping) if queue.ping else None
        if heartbeat:
            undo.callback(heartbeat.close)
        connection = Connection(queue)
        undo.push_async_callback(connection.close)
        jobs = HeldJobs(handler, connection, heartbeat, max_result_bytes)
        undo.push_async_callback(jobs.abandon)
        undo.callback(asyncio.create_task(jobs.obey_stops()).cancel)
        intake = Intake(connection, slots=slots, held=jobs, accept=jobs.start, rest_after_job=rest)
        undo.callback(intake.abandon)
        jobs.on_release = intake.slot_freed
        yield intake, jobs


async def _drain(
    queue: RunPodQueue, intake: Intake, jobs: HeldJobs, seconds: float, *cuts: asyncio.Future[Any]
) -> None:
    """Let the open polls and the jobs end, for `seconds` at most or until one of `cuts`."""

    async def finish() -> None:
        await intake.wait_closed(_LOCAL_POLL_LINGER if queue.socket_path else _POLL_LINGER)
        await jobs.wait_empty()

    intake.close()
    finished = asyncio.create_task(finish())
    await _first_of(finished, *cuts, seconds=seconds)
    finished.cancel()
    intake.abandon()


async def _first_of(*futures: asyncio.Future[Any], seconds: float | None = None) -> None:
    await asyncio.wait(futures, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)


@contextmanager
def _stop_signals() -> Iterator[tuple[asyncio.Future[None], asyncio.Future[None]]]:
    """Yield two futures: asked to stop, and asked again by Ctrl-C not to wait for jobs."""
    loop = asyncio.get_running_loop()
    stop, hurry = loop.create_future(), loop.create_future()

    def receive(number: int) -> None:
        if not stop.done():
            stop.set_result(None)
        elif number == signal.SIGINT and not hurry.done():
            hurry.set_result(None)

    previous = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)}
    for number in previous:
        loop.add_signal_handler(number, receive, number)
    try:
        yield stop, hurry
    finally:
        for number, handler in previous.items():
            loop.remove_signal_handler(number)
            signal.signal(number, handler)
