"""JSON answers, and one form for every refusal."""

import logging
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from podllm.errors import InvalidRequest, PodllmError, RateLimited, ServerError
from podllm.system import strict_json

log = logging.getLogger(__name__)

JSON = "application/json"


def json_response(value: Any) -> web.Response:
    """Answer with `value` as JSON. Any `msgspec.Raw` in it is copied in as it is."""
    return web.Response(body=msgspec.json.encode(value), content_type=JSON)


def error_response(error: PodllmError, body: dict[str, Any] | None = None) -> web.Response:
    status = error.code if 400 <= error.code <= 599 else 500
    text = strict_json.dumps(body or error.body())
    response = web.Response(status=status, body=text, content_type=JSON)
    if isinstance(error, RateLimited):
        response.headers["Retry-After"] = str(error.retry_after)
    if status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


@web.middleware
async def errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except PodllmError as error:
        return error_response(error)
    except web.HTTPMethodNotAllowed as refusal:
        methods = " or ".join(sorted(refusal.allowed_methods))
        message = f"{request.path} takes {methods}, not {request.method}."
        response = error_response(InvalidRequest(message, code=405))
        response.headers["Allow"] = refusal.headers["Allow"]
        return response
    except web.HTTPNotFound:
        message = f"There is no route {request.path}. /docs lists them."
        return error_response(InvalidRequest(message, code=404))
    except Exception:
        log.exception("%s %s failed.", request.method, request.path)
        return error_response(ServerError("The endpoint failed; its log has the cause."))
