"""One endpoint of the stand-in platform: its job routes, and the podllm workers behind them."""

import asyncio
import json
import re
import threading
from collections import defaultdict, deque
from contextlib import ExitStack

import aiohttp
from aiohttp import web

from tests.support.process import READY, Process
from tests.support.queue import Queue

_LOOK_EVERY = 0.01
_STREAM_POLL_SECONDS = 0.2
_WORKER = "X-Runpod-Worker-Id"


class Worker:
    def __init__(self, name, version, process):
        self.id, self.version, self.process = name, version, process
        self.forced_status = None
        """Replaces the status that the process would give."""
        self.is_asleep = False
        """As under FlashBoot: unlisted, until a job resumes it with the settings that it had."""

    @property
    def lines(self):
        return self.process.log.splitlines() if self.process else []

    @property
    def url(self):
        return "http://127.0.0.1:" + re.search(r"Listening on \S+:(\d+)", self.process.log)[1]

    def status(self, is_busy=False):
        if self.forced_status or not self.process:
            return self.forced_status or "THROTTLED"
        if (
            self.process.popen.poll() is not None
            or "Requests are answered with" in self.process.log
        ):
            return "UNHEALTHY"
        if not re.search(READY, self.process.log):
            return "INITIALIZING"
        return "RUNNING" if is_busy else "IDLE"


class Endpoint:
    """Scales from zero to one worker when a job comes, with the endpoint's variables."""

    def __init__(self, platform, config):
        self.platform, self.config = platform, config
        self.version = 1
        self.workers = []
        self._started = 0
        self._streamed = {}
        self.calls = []
        """The first part of each call's path, such as `run`."""
        self.edge_seconds = 100
        """An unstreamed call that waits so long is cut, and its job runs on."""
        self.load_balancer_hold = 300
        self.cuts_streams_after = None
        """A job's reader gets only so many chunks, with no sign that more were made."""
        self._faults = defaultdict(deque)
        self._stopping = []
        self._cleanup = ExitStack()
        self.queue = self._cleanup.enter_context(Queue(poll_seconds=0.1))

    def close(self):
        self.scale_to_zero()
        for thread in self._stopping:
            thread.join()
        self._cleanup.close()

    def scale_to_zero(self):
        self._stop(self.workers)

    def _stop(self, workers):
        self.workers = [worker for worker in self.workers if worker not in workers]
        for process in filter(None, (worker.process for worker in workers)):
            process.popen.terminate()
            self._stopping.append(threading.Thread(target=process.__exit__))
            self._stopping[-1].start()

    def wake(self):
        for worker in self.workers:
            worker.is_asleep = False
        if not self.workers and self.config["workers"]["max"]:
            self._start()

    def roll_out(self):
        """Start a worker beside those on old settings, which answer until it is ready."""
        stale = [one for one in self.workers if one.version != self.version and not one.is_asleep]
        current = [worker for worker in self.workers if worker.version == self.version]
        if not self.config["workers"]["max"]:
            self.scale_to_zero()
        elif stale and not current:
            self._start()
        elif stale and not self.platform.keeps_stale_workers and current[0].status() == "IDLE":
            self._stop(stale)

    def _start(self):
        variables = {**self.platform.worker_variables, **self.config["env"]}
        is_queue = self.config["type"] == "QUEUE"
        variables |= self.queue.environment if is_queue else {"PORT": 0, "PORT_HEALTH": 0}
        command = self.platform.worker_command
        has_room = sum(bool(worker.process) for worker in self.workers) < self.platform.hosts
        process = Process(*command, **variables) if command and has_room else None
        self._started += 1
        self.workers = [*self.workers, Worker(f"worker{self._started}", self.version, process)]

    def list_workers(self):
        workers = [
            {
                "id": worker.id,
                "status": worker.status(bool(self.queue.held)),
                "isStale": worker.version != self.version and not self.platform.stale_flag_lags,
                "version": worker.version,
                "gpuCount": self.config["gpu"]["count"],
                "gpuTypeId": worker.process and self.platform.card_in(self.config["gpu"]),
            }
            for worker in self.workers
            if not worker.is_asleep
        ]
        statuses = [worker["status"].lower() for worker in workers]
        kinds = ("running", "idle", "initializing", "throttled", "unhealthy")
        summary = {kind: statuses.count(kind) for kind in kinds} | {"total": len(workers)}
        return {"workers": workers, "summary": summary, "endpointVersion": self.version}

    def inject(self, call, *faults):
        """The next calls of this name get these of the queue's `Fault`s. None lets one pass."""
        self._faults[call].extend(faults)

    async def answer(self, request, route):
        self.calls.append(call := route.partition("/")[0])
        if not (fault := self._faults[call] and self._faults[call].popleft()):
            return await self._answer(request, route)
        if fault.accepted:
            await self._answer(request, route)
        if fault.reset:
            request.transport.abort()
        return web.Response(status=fault.status or 500, body=fault.body, headers=fault.headers)

    async def _answer(self, request, route):
        if self.config["type"] == "LOAD_BALANCER":
            return await self._pass_on(request, route)
        call, _, rest = route.partition("/")
        if call == "openai":
            return await self._openai(request, f"/{rest}")
        if call == "health":
            return web.json_response(self._health())
        if call in ("run", "runsync"):
            job = self._submit((await request.json())["input"])
        elif not (job := self.queue.jobs.get(rest)):
            raise web.HTTPNotFound(text="job not found")
        wait = int(request.query.get("wait", 90_000)) / 1000
        if call == "stream":
            await asyncio.sleep(_STREAM_POLL_SECONDS)
            return web.json_response(self._stream(job))
        if call == "cancel":
            await asyncio.to_thread(self.queue.cancel, job)
        elif call == "status-sync":
            await asyncio.sleep(wait)  # Even on a job that has ended.
        elif call == "runsync":
            has_ended = await _until(job.ended.is_set, min(wait, self.edge_seconds))
            if not has_ended and wait > self.edge_seconds:
                return web.Response(status=524)
        return web.json_response({"id": job.id, "status": job.status, **_result(job)})

    def _submit(self, job_input):
        self.wake()
        return self.queue.submit(job_input)

    def _health(self):
        statuses = [job.status for job in self.queue.jobs.values()]
        names = {"completed": "COMPLETED", "failed": "FAILED"}
        names |= {"inProgress": "IN_PROGRESS", "inQueue": "IN_QUEUE"}
        summary = self.list_workers()["summary"]
        return {
            "jobs": {name: statuses.count(status) for name, status in names.items()},
            "workers": {"idle": summary["idle"], "running": summary["running"]},
        }

    def _stream(self, job):
        status, read = job.status, self._streamed.get(job.id, 0)
        uploads = job.chunk_uploads[read : self.cuts_streams_after]
        self._streamed[job.id] = read + len(uploads)
        return {"status": status, "stream": [json.loads(upload.body) for upload in uploads]}

    async def _openai(self, request, route):
        body = await request.json()
        job = self._submit({"openai_route": route, "openai_input": body})
        if not body.get("stream"):
            if not await _until(job.ended.is_set, self.edge_seconds):
                return web.Response(status=524)
            return web.json_response({"error": job.error} if job.error else job.output[0])
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        try:
            while True:
                has_ended = job.ended.is_set()
                for item in self._stream(job)["stream"]:
                    await response.write(item["output"].encode())
                if has_ended:
                    return response
                await asyncio.sleep(_LOOK_EVERY)
        finally:
            self.queue.cancel(job)

    async def _pass_on(self, request, route):
        self.wake()
        worker = await _until(
            lambda: next((one for one in self.workers if one.status() == "IDLE"), None),
            self.load_balancer_hold,
        )
        if not worker:
            return web.json_response({"detail": "timed out waiting for worker"}, status=400)
        if request.headers.get(_WORKER, f"strict {worker.id}") != f"strict {worker.id}":
            raise web.HTTPNotFound(text="worker not found")
        url, body = f"{worker.url}/{route}", await request.read()
        options = {"data": body, "params": request.query}
        options["headers"] = {"Content-Type": request.content_type}
        async with aiohttp.request(request.method, url, **options) as answer:
            headers = {"Content-Type": answer.content_type, _WORKER: worker.id}
            if retry_after := answer.headers.get("Retry-After"):
                headers["Retry-After"] = retry_after
            response = web.StreamResponse(status=answer.status, headers=headers)
            await response.prepare(request)
            async for data in answer.content.iter_any():
                await response.write(data)
        return response


def _result(job):
    return json.loads(job.result_uploads[0].body) if job.result_uploads else {}


async def _until(condition, seconds):
    """Return the condition's first true value, or None when the time is up."""
    for _ in range(int(seconds / _LOOK_EVERY)):
        if value := condition():
            return value
        await asyncio.sleep(_LOOK_EVERY)
    return None
