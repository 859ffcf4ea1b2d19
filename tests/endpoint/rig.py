"""The endpoint on loopback, in the test's own loop, with the test in the worker's place."""

import asyncio
import json
import os
import socket
import tempfile
from contextlib import ExitStack, asynccontextmanager

import aiohttp

from podllm.endpoint.control import Exposure, ServerConfig
from podllm.endpoint.process.child import serve
from podllm.endpoint.queue.limits import Limits


class Worker:
    def __init__(self, session):
        self._session = session

    async def take(self):
        return await self._poll("/job-take/w")

    async def take_batch(self, size):
        return await self._poll(f"/job-take-batch/w?batch_size={size}")

    async def jobs_to_stop(self):
        return (await self._poll("/job-stop/w"))["jobsToStop"]

    async def send(self, job, *chunks):
        for chunk in chunks:
            await self._upload("job-stream", job, output=chunk)

    async def finish(self, job, output):
        await self._upload("job-done", job, output=output)

    async def fail(self, job, error):
        await self._upload("job-done", job, error=error.text())

    async def _poll(self, path):
        while True:
            async with self._session.get(path) as response:
                if response.status == 200:
                    return await response.json()

    async def _upload(self, route, job, **body):
        async with self._session.post(f"/{route}/w/{job['id']}", data=json.dumps(body)) as response:
            assert response.status == 200


class Rig:
    def __init__(self, url, http, worker, control):
        self.url, self.http, self.worker, self._control = url, http, worker, control

    async def call(self, method, path, body=None, *, status=200, **options):
        async with self.http.request(method, path, json=body, **options) as response:
            assert response.status == status, await response.text()
            return await response.json()

    async def get(self, path, **options):
        return await self.call("GET", path, **options)

    async def post(self, path, body=None, **options):
        return await self.call("POST", path, body, **options)

    async def submit(self, **fields):
        return (await self.post("/run", {"input": {"prompt": "Hi"}, **fields}))["id"]

    async def start_job(self, **fields):
        await self.submit(**fields)
        return await self.worker.take()

    async def ended(self, job_id):
        return await self.get(f"/status/{job_id}?wait=60000")

    async def status_of(self, path):
        async with self.http.get(path) as response:
            return response.status

    def say(self, command, value):
        self._control.sendall(command.line(value))

    def stop(self):
        self._control.shutdown(socket.SHUT_WR)


@asynccontextmanager
async def open_rig(limits=None, **plan_fields):
    """The socket is always on loopback, whatever `exposure` the endpoint is told that it has."""
    with ExitStack() as stack:
        path = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "queue")
        public = socket.create_server(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{public.getsockname()[1]}"
        usual = {
            "public_fd": public.detach(),
            "worker_fd": socket.create_server(path, family=socket.AF_UNIX).detach(),
            "health_fd": None,
            "health_path": "/ping",
            "host": "127.0.0.1",
            "exposure": Exposure.LOOPBACK,
            "limits": limits or Limits(linger=0),
            "api_key": None,
            "webhook_hosts": [],
            "log_level": "INFO",
        }
        ours, theirs = socket.socketpair()
        stack.enter_context(ours)
        serving = asyncio.create_task(serve(ServerConfig(**usual | plan_fields), theirs))
        try:
            async with (
                asyncio.timeout(120),
                aiohttp.ClientSession(url) as http,
                aiohttp.ClientSession("http://queue", connector=aiohttp.UnixConnector(path)) as own,
            ):
                yield Rig(url, http, Worker(own), ours)
        finally:
            ours.close()
            await serving
