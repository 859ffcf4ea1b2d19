"""RunPod's routes for workers, served on the private socket."""

import msgspec
from aiohttp import web

from podllm.endpoint.http.responses import json_response
from podllm.endpoint.queue.job_queue import JobQueue
from podllm.jobs.caller import HEADERS_FIELD

_POLL_SECONDS = 20.0


class _Upload(msgspec.Struct):
    output: msgspec.Raw = msgspec.Raw(b"null")
    error: str | None = None


_read_upload = msgspec.json.Decoder(_Upload).decode


def worker_app(queue: JobQueue) -> web.Application:
    async def take(request: web.Request) -> web.Response:
        batch_size = request.query.get("batch_size")
        taken = await queue.take(int(batch_size or 1), _POLL_SECONDS)
        jobs = [
            {
                "id": job.attempt_id,
                "input": msgspec.Raw(job.input),
                HEADERS_FIELD: msgspec.Raw(job.headers),
            }
            for job in taken
        ]
        return json_response(jobs if batch_size else jobs[0]) if jobs else web.Response(status=204)

    async def stop(_request: web.Request) -> web.Response:
        ids = await queue.take_stops(_POLL_SECONDS)
        return json_response({"jobsToStop": ids}) if ids else web.Response(status=204)

    async def stream(request: web.Request) -> web.Response:
        upload = _read_upload(await request.read())
        queue.add_chunk(request.match_info["job"], bytes(upload.output))
        return web.Response()

    async def done(request: web.Request) -> web.Response:
        upload = _read_upload(await request.read())
        queue.finish(request.match_info["job"], bytes(upload.output), upload.error)
        return web.Response()

    app = web.Application(client_max_size=0)
    app.router.add_get("/job-take/{worker}", take)
    app.router.add_get("/job-take-batch/{worker}", take)
    app.router.add_get("/job-stop/{worker}", stop)
    app.router.add_post("/job-stream/{worker}/{job}", stream)
    app.router.add_post("/job-done/{worker}/{job}", done)
    return app
