"""The endpoint's process: it serves the sockets that its parent bound, until told to stop."""

import asyncio
import contextlib
import json
import os
import resource
import socket
import time

import msgspec
import uvloop

from podllm.endpoint.control import Command, ServerConfig
from podllm.endpoint.http.app import health_app, public_app, serving
from podllm.endpoint.http.worker_api import worker_app
from podllm.endpoint.queue.job_queue import JobQueue
from podllm.endpoint.queue.record import JobRecord, Status
from podllm.endpoint.queue.webhooks import Webhooks
from podllm.errors import ServerError, read_error
from podllm.system.logs import configure_logging
from podllm.system.processes import read_payload
from podllm.system.signals import STOP_SIGNALS, reset_signals

_LONGEST_LINE = 2**26
_METRICS_SECONDS = 5


class Parent:
    """The child's end of the control socket."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._sharing = False
        self._series: asyncio.Future[str] | None = None

    async def apply_commands(self, queue: JobQueue) -> None:
        """Apply the parent's commands, until it closes its end."""
        async for line in self._reader:
            match json.loads(line):
                case Command.READY, _:
                    queue.ready = True
                case Command.DRAINING, _:
                    queue.draining = True
                case Command.FAILED, error:
                    queue.fail_all(read_error(error))
                case Command.SHARING_METRICS, sharing:
                    self._sharing = sharing
                case Command.METRICS, text if self._series:
                    self._series.set_result(text)
                    self._series = None

    async def engine_series(self) -> str:
        """Ask for the engine's metrics. They are empty if there is no engine, or no answer."""
        if not self._sharing:
            return ""
        series = self._series = self._series or asyncio.Future()
        self._writer.write(b"?")
        await asyncio.wait([series], timeout=_METRICS_SECONDS)
        return series.result() if series.done() else ""


async def serve(config: ServerConfig, control: socket.socket) -> None:
    reader, writer = await asyncio.open_connection(sock=control, limit=_LONGEST_LINE)
    parent = Parent(reader, writer)
    webhooks = Webhooks(config.webhook_rule, config.limits.webhook_pause)
    queue = JobQueue(config.limits, on_end=webhooks.send)
    webhooks.on_delivered = queue.mark_read
    apps = {
        config.public_fd: public_app(queue, config, parent.engine_series),
        config.worker_fd: worker_app(queue),
    }
    if config.health_fd is not None:
        apps[config.health_fd] = health_app(queue, config.health_path)
    async with contextlib.AsyncExitStack() as servers:
        servers.callback(writer.close)
        for fd, app in apps.items():
            await servers.enter_async_context(serving(app, fd))
        await parent.apply_commands(queue)
        queue.fail_all(ServerError("The endpoint is shutting down.", code=503))
        deliveries = asyncio.create_task(webhooks.finish(config.limits.linger))
        for job in list(queue.jobs.values()):
            await _let_client_fetch(queue, job)
        await deliveries


async def _let_client_fetch(queue: JobQueue, job: JobRecord) -> None:
    """Wait a moment for a polling client to fetch a job that has just ended."""
    left = (job.ended_at or 0) + queue.limits.linger - time.monotonic()
    if left > 0 and job.status is not Status.CANCELLED:
        await job.changed.wait_until(lambda: job.id in queue.read or job.id not in queue.jobs, left)


def main() -> None:
    reset_signals(*STOP_SIGNALS)  # A supervisor may signal all processes; the parent stops this.
    control_fd, fields = read_payload()
    config = msgspec.convert(fields, ServerConfig)
    configure_logging(config.log_level, {**os.environ, "PODLLM_API_KEY": config.api_key or ""})
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    uvloop.run(serve(config, socket.socket(fileno=control_fd)))


if __name__ == "__main__":
    main()
