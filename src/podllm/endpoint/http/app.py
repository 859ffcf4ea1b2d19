"""The public routes, put together, and the server that runs an app."""

import asyncio
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import cache
from typing import Any

from aiohttp import web
from aiohttp.http import RawRequestMessage
from aiohttp.typedefs import Handler

from podllm.endpoint.control import BACKLOG, Access, ServerConfig
from podllm.endpoint.http.access import guard
from podllm.endpoint.http.client_api import ClientApi
from podllm.endpoint.http.metrics import Metrics
from podllm.endpoint.http.openai_api import openai_routes
from podllm.endpoint.http.responses import errors_as_json
from podllm.endpoint.http.submission import Submitter, return_request_id
from podllm.endpoint.queue.job_queue import JobQueue
from podllm.jobs.routes import tidy

_PREFIX = "/v2/{endpoint}"


def ping_handler(queue: JobQueue) -> Handler:
    async def ping(_request: web.Request) -> web.Response:
        """204 while the model loads, 200 when it is ready, 503 once it has failed or must stop."""
        if queue.failure or queue.draining:
            return web.json_response({"status": "unhealthy"}, status=503)
        return web.json_response({"status": "healthy"}) if queue.ready else web.Response(status=204)

    return ping


async def _name_server(_request: web.Request, response: web.StreamResponse) -> None:
    """Tell podllm's client that RunPod's rate limits do not apply."""
    response.headers["Server"] = "podllm"


def health_app(queue: JobQueue, path: str) -> web.Application:
    app = web.Application()
    app.router.add_get(tidy(path), ping_handler(queue))
    return app


def guarded_app(access: Access, public: Handler) -> web.Application:
    """An app with no routes yet, which checks its callers and gives refusals one form."""
    app = web.Application(middlewares=[errors_as_json])
    guard(app, access, public)
    app.on_response_prepare.append(return_request_id)
    return app


def public_app(
    queue: JobQueue, config: ServerConfig, engine_series: Callable[[], Awaitable[str]]
) -> web.Application:
    ping, submitter = ping_handler(queue), Submitter(queue, config.api_key)
    listed = [
        *ClientApi(submitter, config.webhook_rule).routes(),
        web.get("/metrics", Metrics(queue, engine_series).metrics),
        web.get("/ping", ping),
        web.get(tidy(config.health_path), ping),
    ]
    # By path, so that HEALTH_CHECK_PATH can take over a route such as /health.
    described = {route.path: route for route in listed}.values()

    @cache
    def pages() -> dict[str, tuple[bytes, str]]:
        from podllm.endpoint.http.openapi import render  # Importing FastAPI would slow the start.

        return render(described)

    async def docs(request: web.Request) -> web.Response:
        body, content_type = (await asyncio.to_thread(pages))[request.url.name]
        return web.Response(body=body, content_type=content_type)

    routes = [*described, web.get("/docs", docs), web.get("/openapi.json", docs)]
    routes += openai_routes(submitter)
    app = guarded_app(config, ping)
    app.on_response_prepare.append(_name_server)
    app.add_routes(routes)
    app.add_routes(web.route(r.method, _PREFIX + r.path, r.handler, **r.kwargs) for r in routes)
    return app


@asynccontextmanager
async def serving(app: web.Application, fd: int) -> AsyncIterator[None]:
    """Serve `app` on a listening socket, forgiving doubled and trailing slashes."""
    # Cancelling the handler of a closed connection is how a disconnect reaches the queue.
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=1)
    await runner.setup()
    assert runner.server
    make_request = runner.server.request_factory

    # aiohttp's own way is a redirect, which many clients do not follow with a POST.
    def with_tidy_path(message: RawRequestMessage, *others: Any) -> web.BaseRequest:
        path = message.url.raw_path
        if "//" in path or path.endswith("/"):
            url = message.url.with_path(tidy(path), encoded=True, keep_query=True)
            message = message._replace(url=url)
        return make_request(message, *others)

    runner.server.request_factory = with_tidy_path
    try:
        await web.SockSite(runner, socket.socket(fileno=fd), backlog=BACKLOG).start()
        yield
    finally:
        await runner.cleanup()
