"""A loopback stand-in for RunPod's queue: it records every request and fails on demand."""

import asyncio
import contextlib
import json
import os
import re
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NoReturn, Self
from urllib.parse import unquote

import uvloop
from aiohttp import web
from yarl import URL

Kind = Literal["take", "stream", "done", "stop", "ping"]
API_KEY = "stand-in-worker-key"
_ROUTE = re.compile("/v2/endpoint/(?P<call>[^/]+)/[^/]+(?:/(?P<job>[^/]+))?")
LONGEST_URL = 16_000
"""Cloudflare's limit, in front of the live queue."""
_HANG = 300  # Seconds after which a wait counts as a hang.


@dataclass(slots=True)
class Request:
    """One call by the worker. Every time here is `time.monotonic()` at the queue."""

    kind: Kind
    method: str
    url: URL
    headers: Mapping[str, str]
    body: bytes
    job_id: str | None
    at: float
    port: int
    """The worker's end of the connection."""
    replied: bool = False

    @property
    def path(self) -> str:
        return self.url.path

    @property
    def query(self) -> Mapping[str, str]:
        return self.url.query


@dataclass(frozen=True)
class Fault:
    """What a request gets in place of its answer. With only a `delay`, the answer comes late."""

    status: int | None = None
    body: bytes = b""
    headers: Mapping[str, str] = field(default_factory=dict)
    reset: bool = False
    delay: float = 0
    until: threading.Event | None = None
    """The reply is held back until this is set."""
    accepted: bool = False
    """The request takes effect first, and only its reply is lost or late."""


def _parse(body: bytes) -> Any:
    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is not JSON")

    return json.loads(body.decode(), parse_constant=refuse)


@dataclass(eq=False)
class Job:
    """Uploads are parsed only when read, so that the queue costs a benchmark little."""

    id: str
    input: Any
    submitted_at: float = field(default_factory=time.monotonic)
    taken_at: float | None = None
    finished_at: float | None = None
    cancelled: bool = False
    chunk_uploads: list[Request] = field(default_factory=list)
    result_uploads: list[Request] = field(default_factory=list)
    ended: threading.Event = field(default_factory=threading.Event)

    def as_json(self) -> bytes:
        """An input may be given as JSON bytes, so that a large one does not hold the queue up."""
        text = self.input if isinstance(self.input, bytes) else json.dumps(self.input).encode()
        return b'{"id": %b, "input": %b}' % (json.dumps(self.id).encode(), text)

    def wait(self, timeout: float = _HANG) -> Self:
        assert self.ended.wait(timeout), f"job {self.id} is still {self.status}"
        return self

    @property
    def status(self) -> str:
        if self.cancelled:
            return "CANCELLED"
        if self.result_uploads:
            return "FAILED" if self.error else "COMPLETED"
        return "IN_PROGRESS" if self.taken_at else "IN_QUEUE"

    @property
    def chunks(self) -> list[Any]:
        return [_parse(upload.body)["output"] for upload in self.chunk_uploads]

    @property
    def output(self) -> Any:
        result = _parse(self.result_uploads[0].body)
        assert "output" in result, result
        return result["output"]

    @property
    def error(self) -> Any:
        """The `message`, `type`, `param` and `code` of a failed job, else None."""
        text = _parse(self.result_uploads[0].body).get("error")
        return text and json.loads(text)["error"]

    @property
    def uploaded_bytes(self) -> int:
        return sum(len(upload.body) for upload in self.chunk_uploads + self.result_uploads)


class Queue:
    """Serves on a thread of its own inside a `with` block. Give a worker its `environment`.

    As on the platform, jobs that were given to a poll stay taken even if its reply is never read.
    """

    def __init__(self, *, round_trip: float = 0, poll_seconds: float = 1, ping_ms: int = 10_000):
        self.round_trip = round_trip
        self.poll_seconds = poll_seconds
        self.jobs: dict[str, Job] = {}
        self.requests: list[Request] = []
        self.held: set[str] = set()
        self.most_held = 0
        self.open_polls = self.most_open_polls = 0
        self.fault: Callable[[Request], Fault | None] = lambda request: None
        """Replace this to decide each request's fate, or use `inject`."""
        self._ping_ms = ping_ms
        self._dead_sockets: list[int] = []
        self._injected: dict[Kind, deque[Fault]] = {}
        self._waiting: deque[Any] = deque()
        self._to_stop: deque[str] = deque()
        self._changed = threading.Condition()
        self._loop = uvloop.new_event_loop()
        self._job_came, self._stop_came = asyncio.Event(), asyncio.Event()

    def __enter__(self) -> Self:
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self._listen(), self._loop).result()
        return self

    def __exit__(self, *_: object) -> None:
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        for descriptor in self._dead_sockets:
            os.close(descriptor)

    @property
    def environment(self) -> dict[str, str]:
        url = f"http://127.0.0.1:{self._runner.addresses[0][1]}/v2/endpoint"
        return {
            "RUNPOD_POD_ID": "pod",
            "RUNPOD_AI_API_KEY": API_KEY,
            "RUNPOD_WEBHOOK_GET_JOB": f"{url}/job-take/$ID?gpu=any",
            "RUNPOD_WEBHOOK_POST_STREAM": f"{url}/job-stream/$RUNPOD_POD_ID/$ID?gpu=any",
            "RUNPOD_WEBHOOK_POST_OUTPUT": f"{url}/job-done/$RUNPOD_POD_ID/$ID?gpu=any",
            "RUNPOD_WEBHOOK_PING": f"{url}/ping/$RUNPOD_POD_ID?gpu=any",
            "RUNPOD_PING_INTERVAL": str(self._ping_ms),
        }

    @property
    def cpu_seconds(self) -> float:
        return time.clock_gettime(time.pthread_getcpuclockid(self._thread.ident))

    def submit(self, job_input: Any, job_id: str | None = None) -> Job:
        return self._enqueue([Job(job_id or str(uuid.uuid4()), job_input)])[0]

    def submit_all(self, inputs: Iterable[Any]) -> list[Job]:
        return self._enqueue([Job(str(uuid.uuid4()), job_input) for job_input in inputs])

    def cancel(self, job: Job) -> None:
        """Cancel a job, or time it out: a worker cannot tell the two apart."""
        self._loop.call_soon_threadsafe(self._cancel, job)
        job.wait()

    def inject(self, kind: Kind, *faults: Fault) -> None:
        """The next requests of this kind get these faults, one each."""
        self._injected.setdefault(kind, deque()).extend(faults)

    def drop_connections(self, *, silently: bool = False) -> None:
        """Close every connection. `silently`, the worker is not told, and gets no reply on them."""

        async def drop() -> None:
            for connection in self._runner.server.connections:
                if (transport := connection.transport) and not transport.is_closing():
                    if silently:
                        socket = transport.get_extra_info("socket")
                        self._dead_sockets.append(os.dup(socket.fileno()))
                    transport.abort()

        asyncio.run_coroutine_threadsafe(drop(), self._loop).result()

    def calls(self, kind: Kind) -> list[Request]:
        return [request for request in self.requests if request.kind == kind]

    def wait_until(self, condition: Callable[[], object], timeout: float = _HANG) -> None:
        """The condition is looked at again whenever the queue changes."""
        with self._changed:
            assert self._changed.wait_for(condition, timeout), "the queue waited in vain"

    def wait_until_replied(self, kind: Kind) -> None:
        self.wait_until(lambda: all(request.replied for request in self.calls(kind)))

    def let_the_worker_settle(self) -> None:
        """For showing that something does not happen: wait for more polls on the stop channel."""
        seen = len(self.calls("stop"))
        self.wait_until(lambda: len(self.calls("stop")) >= seen + 3)

    def _enqueue(self, jobs: list[Job]) -> list[Job]:
        self.jobs.update((job.id, job) for job in jobs)
        self._waiting.extend(jobs)
        self._loop.call_soon_threadsafe(self._job_came.set)
        return jobs

    def _cancel(self, job: Job) -> None:
        if job.ended.is_set():
            return
        job.cancelled = True
        if job.taken_at:
            self._to_stop.append(job.id)
            self._stop_came.set()
        else:
            self._waiting.remove(job)
        self._end(job)

    def _end(self, job: Job) -> None:
        self.held.discard(job.id)
        job.finished_at = job.finished_at or time.monotonic()
        job.ended.set()
        self._notify()

    def _notify(self) -> None:
        with self._changed:
            self._changed.notify_all()

    async def _listen(self) -> None:
        # With no application or router, since it shares a benchmark's cores.
        options = {"handler_cancellation": True, "max_line_size": 2**20, "access_log": None}
        self._runner = web.ServerRunner(web.Server(self._handle, **options), shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=1024).start()

    async def _handle(self, call: web.BaseRequest) -> web.Response:
        port = call.get_extra_info("peername", ("", 0))[1]
        if len(call.raw_path) > LONGEST_URL:
            return web.Response(status=414)
        if not (route := _ROUTE.fullmatch(call.raw_path.partition("?")[0])):
            return web.Response(status=404)
        body = await call.content.read()
        await self._travel()
        kind: Any = route["call"].removeprefix("job-").removesuffix("-batch")
        job_id, now = route["job"] and unquote(route["job"]), time.monotonic()
        request = Request(kind, call.method, call.rel_url, call.headers, body, job_id, now, port)
        self.requests.append(request)
        injected = self._injected.get(kind)
        fault = injected.popleft() if injected else self.fault(request)
        self._notify()
        response = await (self._fail(call, request, fault) if fault else self._answer(request))
        await self._travel()
        request.replied = True
        if fault:
            self._notify()
        return response

    async def _travel(self) -> None:
        if self.round_trip:
            await asyncio.sleep(self.round_trip / 2)

    async def _fail(self, call: web.BaseRequest, request: Request, fault: Fault) -> web.Response:
        answer = await self._answer(request) if fault.accepted else None
        await asyncio.sleep(fault.delay)
        while fault.until and not fault.until.is_set():
            await asyncio.sleep(0.01)
        if fault.reset and call.transport:
            call.transport.abort()
        if fault.reset or fault.status:
            return web.Response(status=fault.status or 500, body=fault.body, headers=fault.headers)
        return await self._answer(request) if answer is None else answer

    async def _answer(self, request: Request) -> web.Response:
        if request.kind == "take":
            return await self._take(int(request.query.get("batch_size", 0)))
        if request.kind == "stop":
            if not await self._long_poll(self._to_stop, self._stop_came):
                return web.Response(status=204)
            ids = [self._to_stop.popleft() for _ in range(len(self._to_stop))]
            return web.json_response({"jobsToStop": ids})
        if job := self.jobs.get(request.job_id or ""):
            if request.kind == "stream":
                job.chunk_uploads.append(request)
                self._notify()
            else:
                job.result_uploads.append(request)
                self._end(job)
        return web.Response()

    async def _take(self, batch_size: int) -> web.Response:
        self.open_polls += 1
        self.most_open_polls = max(self.most_open_polls, self.open_polls)
        try:
            self._notify()
            if not await self._long_poll(self._waiting, self._job_came):
                return web.Response(status=204)
            count = min(batch_size or 1, len(self._waiting))
            jobs = [self._waiting.popleft() for _ in range(count)]
            for job in jobs:
                job.taken_at = time.monotonic()
                self.held.add(job.id)
            self.most_held = max(self.most_held, len(self.held))
            body = b",".join(job.as_json() for job in jobs)
            body = b"[%b]" % body if batch_size else body
            return web.Response(body=body, content_type="application/json")
        finally:
            self.open_polls -= 1
            self._notify()

    async def _long_poll(self, items: deque[Any], came: asyncio.Event) -> bool:
        if not items:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self.poll_seconds):
                    while not items:
                        came.clear()
                        await came.wait()
        return bool(items)
