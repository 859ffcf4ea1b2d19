"""The public routes, put together."""

from collections.abc import Awaitable, Callable

from aiohttp import web
from aiohttp.typedefs import Handler

from podllm.endpoint.http.access import check_key, check_not_from_a_page
from podllm.endpoint.http.callers import track_requests
from podllm.endpoint.http.client_api import ClientApi
from podllm.endpoint.http.cors import Cors
from podllm.endpoint.http.docs import docs_routes
from podllm.endpoint.http.metrics import Metrics
from podllm.endpoint.http.openai_api import OpenAIApi
from podllm.endpoint.http.responses import errors_as_json
from podllm.endpoint.process.control import Exposure, ServerConfig
from podllm.endpoint.queue.job_queue import JobQueue
from podllm.jobs.routes import tidy
from podllm.system.safe_fetch import HostRule

_PREFIX = "/v2/{endpoint}"


def _ping(queue: JobQueue) -> Handler:
    async def ping(_request: web.Request) -> web.Response:
        """204 while the model loads, 200 when it is ready, 503 once it has failed or must stop."""
        if queue.failure or queue.leaving:
            return web.json_response({"status": "unhealthy"}, status=503)
        return web.json_response({"status": "healthy"}) if queue.ready else web.Response(status=204)

    return ping


async def _name_server(_request: web.Request, response: web.StreamResponse) -> None:
    """Tells podllm's client that RunPod's rate limits do not apply."""
    response.headers["Server"] = "podllm"


def health_app(queue: JobQueue, path: str) -> web.Application:
    app = web.Application()
    app.router.add_get(tidy(path), _ping(queue))
    return app


def public_app(
    queue: JobQueue,
    config: ServerConfig,
    webhook_rule: HostRule,
    engine_series: Callable[[], Awaitable[str]],
) -> web.Application:
    ping, cors = _ping(queue), Cors(config.allowed_origins)

    @web.middleware
    async def check_access(request: web.Request, handler: Handler) -> web.StreamResponse:
        if (preflight := cors.preflight(request)) is not None:
            return preflight
        if request.match_info.handler != ping:
            if config.api_key:
                check_key(request, config.api_key)
            elif config.exposure is not Exposure.OWNER and not cors.allows(request):
                check_not_from_a_page(request, config.exposure, config.host)
        return await handler(request)

    # By path, so that HEALTH_CHECK_PATH can take over a route such as /health.
    own_routes = {
        route.path: route
        for route in [
            *ClientApi(queue, webhook_rule).routes(),
            web.get("/metrics", Metrics(queue, engine_series).metrics),
            web.get("/ping", ping),
            web.get(tidy(config.health_path), ping),
        ]
    }.values()
    routes = [*own_routes, *docs_routes(own_routes), *OpenAIApi(queue).routes()]
    prefixed = [web.route(r.method, _PREFIX + r.path, r.handler, **r.kwargs) for r in routes]

    app = web.Application(middlewares=[errors_as_json, check_access])
    app.on_response_prepare.append(_name_server)
    track_requests(app, config.api_key)
    app.on_response_prepare.append(cors.add_headers)
    app.add_routes([*routes, *prefixed])
    return app
