"""RunPod's client API on loopback, with every job's fate and every HTTP fault set by the test.

It enforces the platform's rate limits, over the window that the client has been given.
"""

import asyncio
import json
import time
from collections import Counter, defaultdict
from contextlib import asynccontextmanager
from itertools import count

from aiohttp import web

from podllm.client import connect, rate_limits

WORKER = "X-Runpod-Worker-Id"
# Calls in 10 s, and at once.
LIMITS = {"run": (1000, 200), "cancel": (100, 20)}
LIMITS |= dict.fromkeys(("status", "stream", "openai"), (2000, 400))


def prompts_of(job_input):
    prompt = job_input["prompt"]
    return prompt if isinstance(prompt, list) else [prompt]


def echo(job_input):
    """A finished job that answers each prompt with itself in capitals."""
    usage = {"input": 2, "output": 1}
    choices = [
        {"prompt_index": place, "text": prompt.upper(), "finish_reason": "stop", "usage": usage}
        for place, prompt in enumerate(prompts_of(job_input))
    ]
    return {"status": "COMPLETED", "output": [{"seq": 0, "choices": choices, "usage": usage}]}


def failed(error):
    return {"status": "FAILED", "error": error.text()}


def running(_job_input):
    return {"status": "IN_PROGRESS"}


class ScriptedEndpoint:
    """`fate(input)` gives a job's status, with the chunks that it streams under `chunks`."""

    def __init__(self, fate):
        self.fate = fate
        self.inputs = []
        self.jobs = {}
        self.cancelled = []
        self.keys = set()
        self.faults = {}
        """For a route, what its next calls get: a status, a response, or None to be cut off."""
        self.calls = Counter()
        self.over_limit = Counter()
        self.has_status_sync = True
        self.workers = None
        """Behind a load balancer: their ids. Calls go to each in turn, unless they name one."""
        self.worker_of = {}
        self._turns = count()
        self._times, self._in_flight = defaultdict(list), Counter()
        self.may_answer_run = asyncio.Event()
        self.may_answer_run.set()
        self._changed = asyncio.Condition()

    def sizes(self):
        return [len(prompts_of(job_input)) for job_input in self.inputs]

    async def until(self, holds):
        async with self._changed:
            await self._changed.wait_for(holds)

    async def handle(self, request):
        self.keys.add(request.headers.get("Authorization"))
        route, _, job_id = request.match_info["path"].partition("/")
        self.calls[route] += 1
        group = route.removesuffix("-sync")
        most, most_at_once = LIMITS.get(group, (10**9, 10**9))
        times, now = self._times[group], time.monotonic()
        is_too_fast = len(times) >= most and now - times[-most] < rate_limits.WINDOW
        if is_too_fast or self._in_flight[group] >= most_at_once:
            self.over_limit[group] += 1
            return web.Response(status=429)
        times.append(now)
        self._in_flight[group] += 1
        try:
            return await self._route(request, route, job_id)
        finally:
            self._in_flight[group] -= 1

    async def _route(self, request, route, job_id):
        if not self.workers:
            return await self._answer(request, route, job_id)
        mode, _, worker = request.headers.get(WORKER, "").partition(" ")
        if mode != "strict":
            worker = self.workers[next(self._turns) % len(self.workers)]
        if worker not in self.workers or self.worker_of.get(job_id, worker) != worker:
            return web.Response(status=404)
        response = await self._answer(request, route, job_id)
        if route == "run" and response.status == 200:
            self.worker_of[json.loads(response.text)["id"]] = worker
        response.headers[WORKER] = worker
        return response

    async def _answer(self, request, route, job_id):
        if route == "status-sync" and not self.has_status_sync:
            return web.Response(status=404)
        if self.faults.get(route):
            fault = self.faults[route].pop(0)
            if fault is None:
                request.transport.abort()
            return fault if isinstance(fault, web.Response) else web.Response(status=fault or 500)
        answer = self._act(route, job_id, await request.json() if route == "run" else None)
        async with self._changed:
            self._changed.notify_all()
        if route == "run":
            await self.may_answer_run.wait()
        if route == "status-sync":
            await asyncio.sleep(int(request.query["wait"]) / 1000)  # Even on a job that has ended.
            answer = {"id": job_id, **self.jobs[job_id]}
        return web.json_response(answer)

    def _act(self, route, job_id, body):
        if route == "run":
            job_id = f"job-{len(self.inputs)}"
            self.inputs.append(body["input"])
            self.jobs[job_id] = self.fate(body["input"])
            return {"id": job_id, "status": "IN_QUEUE"}
        if route == "cancel":
            self.cancelled.append(job_id)
            return {"id": job_id, "status": "CANCELLED"}
        if route in ("health", "ping"):
            return {}
        if job_id not in self.jobs:
            raise web.HTTPNotFound
        job = self.jobs[job_id]
        if route == "stream":
            stream = [{"output": chunk} for chunk in job.pop("chunks", [])]
            return {"status": job["status"], "stream": stream}
        job["polls"] = job.get("polls", 0) + 1
        return {"id": job_id, **job}


@asynccontextmanager
async def scripted(fate=echo):
    """Yield the endpoint. Its `url` is set, and its `connection` leads to it."""
    endpoint = ScriptedEndpoint(fate)
    app = web.Application(client_max_size=10_000_000)
    app.router.add_route("*", "/v2/abc/{path:.*}", endpoint.handle)
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
    endpoint.url = f"http://127.0.0.1:{runner.addresses[0][1]}/v2/abc"
    try:
        async with connect(endpoint.url, "key") as endpoint.connection:
            yield endpoint
    finally:
        await runner.cleanup()
