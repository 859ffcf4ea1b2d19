"""The gateway's HTTP server, from its start to its stop."""

import logging
import math
from collections.abc import Sequence
from contextlib import AsyncExitStack

from aiohttp import web

from podllm.config import Config
from podllm.endpoint import Address
from podllm.endpoint.control import Access, Exposure
from podllm.endpoint.http.app import guarded_app, ping_handler, serving
from podllm.endpoint.http.openai_api import openai_routes
from podllm.endpoint.http.submission import Submitter
from podllm.endpoint.process.address import listen_on_port, resolve
from podllm.endpoint.process.parent import url_of
from podllm.endpoint.queue.job_queue import JobQueue
from podllm.endpoint.queue.limits import Limits
from podllm.errors import InvalidRequest
from podllm.gateway.relay import Relay
from podllm.gateway.upstream import Upstream

log = logging.getLogger(__name__)

# The endpoints enforce their own limits. A load balancer takes the largest bodies.
_LIMITS = Limits(request_bytes=30e6, execution_timeout=math.inf, ttl=math.inf)


async def serve(endpoints: Sequence[str], address: Address, config: Config) -> None:
    """Answer for these endpoints, given by name, id or URL, until cancelled."""
    ip, key = resolve(address.host), config.settings.podllm_api_key
    access = Access(
        host=address.host,
        exposure=Exposure.of(ip, is_guarded=bool(key or address.no_auth)),
        api_key=key,
        allowed_origins=config.settings.allowed_origins or (),
    )
    async with AsyncExitStack() as opened:
        upstreams = [await Upstream.locate(given, config.environ) for given in endpoints]
        for upstream in upstreams:
            opened.push_async_callback(upstream.close)
            served = ", ".join(upstream.models) or "models that only its worker can name"
            log.info("%s serves %s.", upstream.name, served)
        queue = JobQueue(_LIMITS, on_end=lambda _: None)
        queue.ready = True
        listener = listen_on_port(ip, address.port)
        url = url_of(listener)
        await opened.enter_async_context(serving(_app(queue, access), listener.detach()))
        log.info("Listening on %s", url)
        await Relay(queue, upstreams).run()


def _app(queue: JobQueue, access: Access) -> web.Application:
    async def refuse(request: web.Request) -> web.Response:
        message = "The gateway offers the OpenAI and Anthropic routes, such as /v1/models"
        raise InvalidRequest(f"{message}, and not {request.method} {request.path}.", code=404)

    app = guarded_app(access, ping := ping_handler(queue))
    app.add_routes([web.get("/ping", ping), *openai_routes(Submitter(queue, access.api_key))])
    app.router.add_route("*", "/{other:.*}", refuse)
    return app
