"""A loopback stand-in for RunPod's management API, with pages, errors and a rate limit.

With `EXCHANGES_VARIABLE` set, each call and its reply go to that file, for `make check-api`.
"""

import asyncio
import json
import math
import os
import threading
import time
from collections import deque
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from http import HTTPStatus

from aiohttp import web

from tests.support.process import ROOT
from tests.support.runpod_endpoint import Endpoint

KEY = "stand-in-account-key"
VOLUME = "volume1"
VOLUME_CENTRE, OTHER_CENTRE = "EU-RO-1", "US-KS-2"
EXCHANGES_VARIABLE = "RUNPOD_STAND_IN_EXCHANGES"
HANDLER = (ROOT / "handler.py",)
FAKE_HANDLER = ("-m", "tests.support.fake_podllm", "handler")

_EPOCH = datetime(2026, 1, 1, tzinfo=UTC)
_DAY = 86_400
_CARDS = (
    ("RTX A4000", "AMPERE_16", 16, 0.5),
    ("RTX A4500", "AMPERE_16", 20, 0.5),
    ("L4", "AMPERE_24", 24, 0.7),
    ("A40", "AMPERE_48", 48, 1.2),
    ("H100", "ADA_80_PRO", 80, 4.0),
    ("RTX 5090", "ADA_32_PRO", 32, None),
    ("RTX 3070", None, 8, None),
)


@dataclass(frozen=True)
class Call:
    method: str
    path: str
    body: dict | None


@dataclass(frozen=True)
class Fault:
    """What a call gets in place of its reply. Without a status, the connection breaks."""

    status: int | None = None
    accepted: bool = False
    """The call takes effect all the same."""


class Refusal(Exception):
    def __init__(self, status, detail, **headers):
        self.status, self.detail, self.headers = status, detail, headers


def _time(seconds):
    return (_EPOCH + timedelta(seconds=seconds)).isoformat()


class RunPod:
    """Serves on a thread of its own inside a `with` block. Give a command its `environment`.

    Workers run `python *worker_command` whatever their image; with None, they stay throttled.
    """

    def __init__(self, worker_command=FAKE_HANDLER):
        self.worker_command = worker_command
        self.worker_variables = {}
        self.endpoints = {}
        self.calls = []
        self.page_size = 2
        self.rate_limit = (10_000, 60)
        """So many calls in so many seconds."""
        self.out_of_stock = set()
        self.most_gpus = {}
        """The largest worker that a pool has free, where that is below 8."""
        self.newest_cuda = {}
        """Of a pool's free hosts, where that is below 13.2."""
        self.far_from_the_volume = set()
        self.unlisted = set()
        """Ids that the list lacks until the next create, as if it lagged."""
        self.keeps_stale_workers = False
        """A roll-out takes minutes. While this is set, it does not end."""
        self.stale_flag_lags = False
        self.hosts = math.inf
        """An endpoint's workers beyond so many stay throttled."""
        self.billed = {}
        """Each endpoint id's dollars, for each day up to today."""
        self.lines_per_connection = math.inf
        self._window = (-math.inf, 0)
        self._faults = {}
        self._all = []

    def __enter__(self):
        app = web.Application()
        one = "/v2/serverless/{id}"
        routes = {
            ("GET", "/v2/billing/serverless"): self._billing,
            ("GET", "/v2/catalog/gpus"): self._catalog,
            ("GET", "/v2/network-volumes/{id}"): self._volume,
            ("GET", "/v2/serverless"): self._list,
            ("POST", "/v2/serverless"): self._create,
            ("PATCH", one): self._update,
            ("DELETE", one): self._delete,
            ("GET", one + "/workers"): self._workers,
            ("GET", one + "/workers/{workerId}/logs"): self._logs,
        }
        for (method, path), answer in routes.items():
            app.router.add_route(method, path, self._managed(answer))
        app.router.add_route("*", "/jobs/v2/{id}/{route:.+}", self._job_call)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
        self._loop = asyncio.new_event_loop()
        self._loop.run_until_complete(self._runner.setup())
        self._loop.run_until_complete(web.TCPSite(self._runner, "127.0.0.1", 0).start())
        self._rolling = self._loop.create_task(self._roll_out())
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        self.environment = {
            "RUNPOD_API_BASE_URL": self.url,
            "RUNPOD_ENDPOINT_BASE_URL": f"{self.url}/jobs/v2",
            "RUNPOD_API_KEY": KEY,
        }
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._rolling.cancel)
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        for endpoint in self._all:
            endpoint.close()

    @property
    def only(self):
        (endpoint,) = self.endpoints.values()
        return endpoint

    def card_in(self, gpu):
        """The card that a worker gets: one of the first pool's."""
        return next(f"NVIDIA {name}" for name, pool, *_ in _CARDS if pool == gpu["pools"][0])

    def inject(self, method, *faults):
        """The next calls with this method get these faults, one each."""
        self._faults.setdefault(method, deque()).extend(faults)

    def bodies(self, method):
        return [call.body for call in self.calls if call.method == method]

    def add(self, name, **fields):
        """Make an endpoint, with RunPod's defaults for what is not given."""
        number = len(self._all) + 1
        config = {"name": name, "type": "QUEUE", "image": "org/image", "env": {}, "timeout": 0}
        config |= {"flashboot": "OFF", "networkVolumes": [], "dataCenterIds": []}
        config |= {"scaling": {"type": "QUEUE_DELAY", "queueDelay": 4}}
        config |= {"workers": {"min": 0, "max": 3, "idleTimeout": 10}, **fields}
        gpu = {
            "pools": ["AMPERE_16"],
            "count": 1,
            "allowedCudaVersions": [],
            "minCudaVersion": None,
        }
        config |= {
            "gpu": gpu | fields.get("gpu", {}),
            "id": f"ep{number}",
            "createdAt": _time(number),
        }
        self._check(config)
        base = f"{self.url}/jobs/v2/{config['id']}"
        calls = {
            "run": "run",
            "runSync": "runsync",
            "purgeQueue": "purge-queue",
            "health": "health",
        }
        calls |= {call: f"{call}/JOB" for call in ("status", "stream", "cancel", "retry")}
        config["requestUrls"] = (
            {call: f"{base}/{path}" for call, path in calls.items()}
            if config["type"] == "QUEUE"
            else {"base": base, "health": f"{base}/ping"}
        )
        self.endpoints[config["id"]] = endpoint = Endpoint(self, config)
        self._all.append(endpoint)
        return endpoint

    async def _roll_out(self):
        while True:
            for endpoint in list(self.endpoints.values()):
                endpoint.roll_out()
            await asyncio.sleep(0.05)

    def _check(self, config):
        gpu, by_count = config["gpu"], config["scaling"]["type"] == "REQUEST_COUNT"
        is_queue = config["type"] == "QUEUE"
        rules = {
            "unknown GPU pool": not set(gpu["pools"]) <= {card[1] for card in _CARDS},
            "two CUDA constraints": gpu["allowedCudaVersions"] and gpu["minCudaVersion"],
            "a load balancer scales by request count": not (is_queue or by_count),
            "idleTimeout does not apply": is_queue
            and by_count
            and "idleTimeout" in config["workers"],
        }
        if broken := next((rule for rule, is_broken in rules.items() if is_broken), None):
            raise Refusal(400, broken)
        if not set(config["networkVolumes"]) <= {VOLUME}:
            raise Refusal(404, "network volume not found")

    def _managed(self, answer):
        async def handle(request):
            body = await request.json() if request.can_read_body else None
            self.calls.append(Call(request.method, request.path, body))
            faults = self._faults.get(request.method)
            fault = faults.popleft() if faults else None
            try:
                self._admit(request)
                if not fault or fault.accepted:
                    response = await answer(request, body)
                if fault:
                    if not fault.status:
                        request.transport.abort()
                    raise Refusal(fault.status or 500, "an injected fault")
            except Refusal as refusal:
                problem = {"title": HTTPStatus(refusal.status).phrase, "status": refusal.status}
                response = web.json_response(
                    problem | {"detail": refusal.detail},
                    status=refusal.status,
                    headers=refusal.headers,
                    content_type="application/problem+json",
                )
            if not response.prepared:
                _record(request, body, response, response.text and json.loads(response.text))
            return response

        return handle

    def _admit(self, request):
        if request.headers.get("Authorization") != f"Bearer {KEY}":
            raise Refusal(401, "invalid API key")
        (most, seconds), (began, used), now = self.rate_limit, self._window, time.monotonic()
        self._window = began, used = (now, 1) if now - began >= seconds else (began, used + 1)
        if used > most:
            wait = math.ceil(began + seconds - now)
            headers = {"Retry-After": str(wait), "RateLimit": f'"minute";r=0;t={wait}'}
            raise Refusal(429, "rate limit exceeded for the minute window", **headers)

    def _find(self, request):
        if request.match_info["id"] not in self.endpoints:
            raise Refusal(404, "endpoint not found")
        return self.endpoints[request.match_info["id"]]

    async def _catalog(self, request, _):
        if ("include" in request.query) != ("product" in request.query):
            raise Refusal(400, "include and product go together")

        def stock(pool):
            is_free = (
                pool not in self.out_of_stock
                and int(request.query.get("count", 1)) <= self.most_gpus.get(pool, 8)
                and float(request.query.get("minCudaVersion", 0))
                <= self.newest_cuda.get(pool, 13.2)
            )
            if not is_free:
                return {"availability": "NONE"}
            centres = [OTHER_CENTRE, *[VOLUME_CENTRE] * (pool not in self.far_from_the_volume)]
            places = [{"id": one, "name": one, "availability": "HIGH"} for one in centres]
            return {"availability": "HIGH", "dataCenters": places}

        gpus = [
            {"id": f"NVIDIA {name}", "name": name, "pool": pool, "memory": memory}
            | {"manufacturer": "NVIDIA", "secure": True, "community": False}
            | {"price": {"secure": 9, "community": 9} | ({"serverless": price} if price else {})}
            | {"maxCount": {"secure": 8, "community": 0}}
            | stock(pool)
            for name, pool, memory, price in _CARDS
        ]
        return web.json_response({"gpus": gpus})

    async def _volume(self, request, _):
        if request.match_info["id"] != VOLUME:
            raise Refusal(404, "network volume not found")
        volume = {"id": VOLUME, "name": "models", "size": 100, "type": "STANDARD"}
        return web.json_response(volume | {"dataCenter": VOLUME_CENTRE})

    async def _billing(self, request, _):
        def amounts(dollars):
            parts = {"gpuAmount": dollars * 0.9, "diskAmount": dollars * 0.1}
            return {"totalAmount": dollars, "cpuAmount": 0, "feeAmount": 0, **parts}

        def days(first, last):
            return {"startTime": _time(first * _DAY), "endTime": _time((last + 1) * _DAY)}

        count, wanted = int(request.query.get("lastN", 30)), request.query.get("serverlessId")
        records = [
            {"serverlessId": key, **days(-age, -age), **amounts(dollars)}
            for key, daily in self.billed.items()
            for age, dollars in enumerate(daily[::-1][:count])
            if wanted in (None, key)
        ]
        metadata = {
            "query": {"bucketSize": "day", "serverlessId": wanted, **days(1 - count, 0)},
            "recordCount": len(records),
            "uniqueServerlessCount": len({record["serverlessId"] for record in records}),
            "totals": amounts(sum(record["totalAmount"] for record in records)),
        }
        return web.json_response({"records": records, "metadata": metadata})

    async def _list(self, request, _):
        listed = [one.config for key, one in self.endpoints.items() if key not in self.unlisted]
        start = int(request.query.get("cursor", 0))
        has_more = (end := start + self.page_size) < len(listed)
        paging = {"hasNextPage": has_more, "nextCursor": str(end) if has_more else None}
        return web.json_response({"endpoints": listed[start:end], "pagination": paging})

    async def _create(self, _, body):
        deleted = [one.config for one in self._all if one.config["id"] not in self.endpoints]
        if any(one["name"] == body["name"] for one in deleted):
            raise Refusal(400, "the name of a deleted endpoint is still taken")
        config = self.add(**body).config
        self.unlisted &= {config["id"]}
        return web.json_response(config, status=201)

    async def _update(self, request, body):
        endpoint = self._find(request)
        if "type" in body:
            raise Refusal(422, "additional properties 'type' not allowed")
        gpu = endpoint.config["gpu"] | body.get("gpu", {})
        if "pools" in body.get("gpu", {}):
            gpu["excludedTypes"] = body["gpu"].get("excludedTypes", [])
        gpu["minCudaVersion"] = gpu["minCudaVersion"] or None
        self._check(config := endpoint.config | body | {"gpu": gpu})
        endpoint.config = config
        if body.keys() & {
            "image",
            "args",
            "env",
            "disk",
            "ports",
            "gpu",
            "registry",
            "networkVolumes",
        }:
            endpoint.version += 1
        return web.json_response(config)

    async def _delete(self, request, _):
        self._find(request).scale_to_zero()
        del self.endpoints[request.match_info["id"]]
        return web.Response(status=204)

    async def _workers(self, request, _):
        return web.json_response(self._find(request).list_workers())

    async def _logs(self, request, _):
        """A line's time is its number in seconds, which makes it a cursor too."""
        wanted = request.match_info["workerId"]
        worker = next((one for one in self._find(request).workers if one.id == wanted), None)
        if not worker or not worker.process:
            raise Refusal(404, "worker not found")
        position = max(len(worker.lines) - int(request.query.get("tail", 100)), 0)
        if last := request.headers.get("Last-Event-ID"):
            position = int((datetime.fromisoformat(last) - _EPOCH).total_seconds()) + 1
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        _record(request, None, response, "")
        end = position + self.lines_per_connection
        while position < end:
            if position >= len(lines := worker.lines):
                await asyncio.sleep(0.02)
                continue
            event = {"ts": _time(position), "source": "container", "line": lines[position]}
            await response.write(f"id: {event['ts']}\ndata: {json.dumps(event)}\n\n".encode())
            position += 1
        return response

    async def _job_call(self, request):
        if request.headers.get("Authorization", "").removeprefix("Bearer ") != KEY:
            raise web.HTTPUnauthorized
        if not (endpoint := self.endpoints.get(request.match_info["id"])):
            raise web.HTTPNotFound(text="endpoint not found")
        return await endpoint.answer(request, request.match_info["route"])


def _record(request, body, response, reply):
    if path := os.environ.get(EXCHANGES_VARIABLE):
        exchange = {
            "method": request.method,
            "path": request.match_info.route.resource.canonical,
            "query": dict(request.query),
            "headers": dict(request.headers),
            "body": body,
            "status": response.status,
            "content_type": response.headers.get("Content-Type", "").partition(";")[0],
            "reply": reply,
        }
        with open(path, "a") as file:
            file.write(json.dumps(exchange) + "\n")
