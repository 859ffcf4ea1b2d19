"""Takes calls from the gateway's queue, and has each answered by one job on an endpoint."""

import asyncio
import json
import logging
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack, aclosing
from typing import Any, NoReturn

from podllm.client.job import event_texts
from podllm.config import Settings
from podllm.endpoint.http.bodies import split_object
from podllm.endpoint.queue.job_queue import JobQueue
from podllm.endpoint.queue.record import JobRecord
from podllm.errors import PodllmError, ServerError
from podllm.gateway.routing import choose, describe_models
from podllm.gateway.upstream import Upstream
from podllm.jobs import routes
from podllm.jobs.caller import Headers, request_id_in
from podllm.jobs.shape import JobShape
from podllm.system import strict_json
from podllm.system.logs import log_fields
from podllm.system.tasks import task_group

log = logging.getLogger(__name__)

KEEP_ALIVE_SECONDS = 10.0
"""Also how long a stream's status waits for a refusal, since the first comment makes it 200."""
_KEEP_ALIVE = b'": keep-alive\\n\\n"'
_POLL_SECONDS = 60.0
_DEFAULTS = Settings()


class Relay:
    def __init__(self, queue: JobQueue, upstreams: Sequence[Upstream]) -> None:
        self._queue, self._upstreams = queue, upstreams
        self._running: dict[str, asyncio.Task[None]] = {}

    async def run(self) -> None:
        """Relay until cancelled. Then every open call gets an error, and its job a cancel."""
        async with task_group() as tasks:
            tasks.create_task(self._stop_abandoned())
            try:
                while True:
                    for call in await self._queue.take(1, _POLL_SECONDS):
                        self._running[call.id] = tasks.create_task(self._relay(call))
            finally:
                self._queue.fail_all(ServerError("The gateway is shutting down.", code=503))

    async def _stop_abandoned(self) -> NoReturn:
        while True:
            for call_id in await self._queue.take_stops(_POLL_SECONDS):
                if task := self._running.pop(call_id, None):
                    task.cancel()

    async def _relay(self, call: JobRecord) -> None:
        """End the call with its answer or its error, and log one line."""
        if call.has_ended():  # Its caller left before this task began.
            return
        request_id = request_id_in(Headers(json.loads(call.headers))) or call.id
        line: dict[str, object] = {"job": None, "outcome": "stopped"}
        try:
            output = await self._answer(call, line)
        except Exception as failure:
            error = _public_error(failure)
            self._queue.finish(call.id, b"", error.text())
            line |= {"outcome": "failed", "status": error.code}
        else:
            self._queue.finish(call.id, strict_json.dumps_plain(output), None)
            line["outcome"] = "completed"
        finally:
            self._running.pop(call.id, None)
            total_ms = round((time.monotonic() - call.queued_at) * 1000)
            log_fields(log, **line, total_ms=total_ms, request_id=request_id)

    async def _answer(self, call: JobRecord, line: dict[str, object]) -> list[Any]:
        """Return the call's output, or add its stream to the queue. Note in `line` what is done."""
        given = split_object(call.input)
        route = line["route"] = json.loads(bytes(given["openai_route"]))
        path, model_id = routes.split(route)
        if path == routes.MODELS:
            return [await describe_models(self._upstreams, model_id)]
        body = split_object(bytes(given.get("openai_input", b"{}")))
        model, stream = (json.loads(bytes(body.get(name, b"null"))) for name in ("model", "stream"))
        streams = JobShape.of({"openai_input": {"stream": stream}}, _DEFAULTS).stream
        job_input = {"openai_route": route, "openai_input": body}

        async with AsyncExitStack() as opened:
            if streams:
                job_input["number_chunks"] = True
                opened.callback(asyncio.create_task(self._keep_alive(call)).cancel)
            upstream = await choose(self._upstreams, model)
            line["endpoint"] = upstream.name
            if model == upstream.name and model not in upstream.models:
                del body["model"]  # The worker then takes its own.
            job = await opened.enter_async_context(upstream.open(job_input))
            line["job"] = await job.id()
            if not streams:
                return await job.result()
            async for text in await opened.enter_async_context(aclosing(event_texts(job))):
                self._queue.add_chunk(call.id, strict_json.dumps_plain(text))
        return []

    async def _keep_alive(self, call: JobRecord) -> NoReturn:
        while True:
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            self._queue.add_chunk(call.id, _KEEP_ALIVE)


def _public_error(error: Exception) -> PodllmError:
    if isinstance(error, PodllmError):
        return error
    log.error("A call met an unexpected error.", exc_info=error)
    return ServerError("The gateway failed; its log has the cause.")
