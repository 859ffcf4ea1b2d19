"""The OpenAI routes: a request becomes a job, and the job's output a plain HTTP response."""

import contextlib
import uuid

import msgspec
from aiohttp import web

from podllm.endpoint.http.bodies import RawBody, read_form, read_object
from podllm.endpoint.http.callers import with_caller
from podllm.endpoint.http.event_stream import EventStream
from podllm.endpoint.http.responses import JSON, error_response
from podllm.endpoint.queue.job_queue import JobQueue
from podllm.endpoint.queue.record import JobRecord, Status
from podllm.errors import PodllmError, ServerError, read_error
from podllm.jobs import routes, sse

# The handler refuses what is not offered. These patterns only say what may be an OpenAI route.
_BARE = [path[1:] for path in routes.OFFERED if path not in ("/health", "/metrics")]
_PATHS = ("/openai/{route:.+}", "/{route:" + "|".join(["v1/.+", *_BARE]) + "}")
_STREAM_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}

_split_list = msgspec.json.Decoder(list[msgspec.Raw]).decode


class OpenAIApi:
    def __init__(self, queue: JobQueue) -> None:
        self._queue = queue

    def routes(self) -> list[web.RouteDef]:
        return [
            route
            for path in _PATHS
            for route in (web.get(path, self.call, allow_head=False), web.post(path, self.call))
        ]

    async def call(self, request: web.Request) -> web.StreamResponse:
        route = "/" + request.match_info["route"]
        method = routes.OFFERED.get(str(routes.split(route)[0]), request.method)
        if method != request.method:
            raise web.HTTPMethodNotAllowed(request.method, [method])
        limits = self._queue.limits
        job_input: dict[str, str | RawBody] = {"openai_route": route}
        wants_stream = False
        if request.method == "POST":
            read = read_form if request.content_type == "multipart/form-data" else read_object
            body = job_input["openai_input"] = await read(
                request, limits.request_bytes, self._queue
            )
            wants_stream = body.get("stream") == msgspec.Raw(b"true")
        job = JobRecord(
            id=f"sync-{uuid.uuid4()}",
            input=msgspec.json.encode(job_input),
            execution_timeout=limits.execution_timeout,
            ttl=limits.ttl,
            retention=limits.runsync_retention,
        )
        self._queue.submit(with_caller(job, request))
        try:
            return await self._answer(request, route, job, wants_stream)
        finally:  # Reached early when the client disconnects.
            self._queue.cancel(job)
            self._queue.forget(job)

    async def _answer(
        self, request: web.Request, route: str, job: JobRecord, wants_stream: bool
    ) -> web.StreamResponse:
        """The status line waits for the first chunk, so that a refusal gets its own status."""
        await job.changed.wait_until(job.has_news)
        events = EventStream(route)
        first = events.encode(self._queue.take_chunks(job))
        if not first or sse.is_error(first):
            await job.changed.wait_until(job.has_ended)
            if error := _failure(job):
                # Anthropic's form.
                label = {"type": "error"} if route.startswith(routes.MESSAGES) else {}
                return error_response(error, label | error.body())
            if not first and not wants_stream:
                return _whole_body(job.output or b"null")

        response = web.StreamResponse(headers=_STREAM_HEADERS)
        with contextlib.suppress(ConnectionError):
            await response.prepare(request)
            await response.write(first.encode())
            while job.chunks or not job.has_ended():
                await job.changed.wait_until(job.has_news)
                await response.write(events.encode(self._queue.take_chunks(job)).encode())
            await response.write_eof(events.ending(_failure(job)).encode())
        return response


def _failure(job: JobRecord) -> PodllmError | None:
    if job.status is Status.CANCELLED:
        return ServerError("The job was cancelled.", code=503)
    return None if job.error is None else read_error(job.error)


def _whole_body(output: bytes) -> web.Response:
    """The output is a list of the one body, which is a string where it was not JSON."""
    if output.startswith(b"[") and len(bodies := _split_list(output)) == 1:
        output = bytes(bodies[0])
    if output.startswith(b'"'):
        return web.Response(text=msgspec.json.decode(output, type=str))
    return web.Response(body=output, content_type=JSON)
