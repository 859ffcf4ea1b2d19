"""The OpenAI routes: a request becomes a job, and the job's output a plain HTTP response."""

import contextlib

import msgspec
from aiohttp import web

from podllm.endpoint.http.bodies import RawBody, read_form, read_object
from podllm.endpoint.http.event_stream import EventStream
from podllm.endpoint.http.responses import JSON, error_response
from podllm.endpoint.http.submission import Submission, Submitter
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


def openai_routes(submitter: Submitter) -> list[web.RouteDef]:
    queue, limit = submitter.queue, submitter.queue.limits.request_bytes

    async def call(request: web.Request) -> web.StreamResponse:
        route = "/" + request.match_info["route"]
        method = routes.OFFERED.get(str(routes.split(route)[0]), request.method)
        if method != request.method:
            raise web.HTTPMethodNotAllowed(request.method, [method])
        job_input: dict[str, str | RawBody] = {"openai_route": route}
        wants_stream = False
        if request.method == "POST":
            read = read_form if request.content_type == "multipart/form-data" else read_object
            body = job_input["openai_input"] = await read(request, limit, queue)
            wants_stream = body.get("stream") == msgspec.Raw(b"true")
        job = submitter.submit(request, Submission(input=msgspec.json.encode(job_input)), sync=True)
        try:
            return await _answer(queue, request, route, job, wants_stream)
        finally:  # Reached early when the client disconnects.
            queue.cancel(job)
            queue.remove(job)

    gets = [web.get(path, call, allow_head=False) for path in _PATHS]
    return gets + [web.post(path, call) for path in _PATHS]


async def _answer(
    queue: JobQueue, request: web.Request, route: str, job: JobRecord, wants_stream: bool
) -> web.StreamResponse:
    """Send the job's output. The status waits for the first chunk, as that may be a refusal."""
    await job.changed.wait_until(job.has_updates)
    events = EventStream(route)
    first = events.encode(queue.take_chunks(job))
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
            await job.changed.wait_until(job.has_updates)
            await response.write(events.encode(queue.take_chunks(job)).encode())
        await response.write_eof(events.ending(_failure(job)).encode())
    return response


def _failure(job: JobRecord) -> PodllmError | None:
    if job.status is Status.CANCELLED:
        return ServerError("The job was cancelled.", code=503)
    return None if job.error is None else read_error(job.error)


def _whole_body(output: bytes) -> web.Response:
    """Unwrap the output: a list of one body, which is a string where it was not JSON."""
    if output.startswith(b"[") and len(bodies := _split_list(output)) == 1:
        output = bytes(bodies[0])
    if output.startswith(b'"'):
        return web.Response(text=msgspec.json.decode(output, type=str))
    return web.Response(body=output, content_type=JSON)
