"""Who may call: those with the key or, where there is none, anything but an unlisted web page."""

import hmac
import ipaddress
from urllib.parse import urlsplit

from aiohttp import web
from aiohttp.typedefs import Handler

from podllm.endpoint.control import Access, Exposure
from podllm.errors import InvalidRequest

_FOREIGN_ORIGIN = (
    "A web page of another Origin may not call this server. Add that origin to "
    "ALLOWED_ORIGINS to allow it."
)
_CORS_HEADERS = {
    "Access-Control-Allow-Methods": "GET, POST",
    "Access-Control-Allow-Private-Network": "true",
    "Access-Control-Expose-Headers": "X-Request-Id, Retry-After",
    "Access-Control-Max-Age": "600",
}


def guard(app: web.Application, config: Access, public: Handler) -> None:
    """Check the caller of every route of `app` but `public`, and add the CORS headers."""
    origins = config.allowed_origins

    def is_listed(origin: str | None) -> bool:
        return origin is not None and ("*" in origins or origin.lower() in origins)

    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        origin = request.headers.get("Origin")
        if request.method == "OPTIONS" and origin is not None:  # A preflight never has a key.
            if not is_listed(origin):
                raise InvalidRequest(_FOREIGN_ORIGIN, code=403)
            asked = request.headers.get("Access-Control-Request-Headers", "*")
            return web.Response(status=204, headers={"Access-Control-Allow-Headers": asked})
        if request.match_info.handler != public:
            if config.api_key:
                _check_key(request, config.api_key)
            elif config.exposure is not Exposure.OWNER and not is_listed(origin):
                _refuse_web_pages(request, config)
        return await handler(request)

    async def add_cors_headers(request: web.Request, response: web.StreamResponse) -> None:
        if origins:
            response.headers.add("Vary", "Origin")
        if (origin := request.headers.get("Origin")) and is_listed(origin):
            response.headers.update(_CORS_HEADERS | {"Access-Control-Allow-Origin": origin})

    app.middlewares.append(check)
    app.on_response_prepare.append(add_cors_headers)


def _check_key(request: web.Request, key: str) -> None:
    authorization = request.headers.get("Authorization", "")
    scheme, _, rest = authorization.partition(" ")
    bearer = rest.strip() if scheme.lower() == "bearer" else ""
    texts = key, authorization, bearer, request.headers.get("X-Api-Key", "")
    wanted, *offered = (text.encode(errors="surrogateescape") for text in texts)
    if not any(hmac.compare_digest(one, wanted) for one in offered):
        raise InvalidRequest(
            "The API key is missing or wrong. Send it in the Authorization header.", code=401
        )


def _refuse_web_pages(request: web.Request, config: Access) -> None:
    """Refuse cross-site requests, seen in `Origin` or `Sec-Fetch-Site`, and DNS rebinding.

    On a network, programs call by names unknown here, so only a browser's `Host` is checked.
    """
    host = request.headers.get("Host", config.host)
    origin, site = request.headers.get("Origin"), request.headers.get("Sec-Fetch-Site")
    may_be_page = config.exposure is Exposure.LOOPBACK or origin is not None or site is not None
    is_same_origin = origin in (None, f"http://{host}")
    if may_be_page and not _is_own_host(host, config):
        if not is_same_origin and origin != f"https://{host}":
            raise InvalidRequest(_FOREIGN_ORIGIN, code=403)
        advice = "Set PODLLM_API_KEY to allow that for callers with the key."
        raise InvalidRequest(f"The Host {host!r} does not name this server. {advice}", code=403)
    follows_link_to_docs = request.path == "/docs" and origin is None
    if not is_same_origin or (site in ("cross-site", "same-site") and not follows_link_to_docs):
        raise InvalidRequest(_FOREIGN_ORIGIN, code=403)


def _is_own_host(host: str, config: Access) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
        if name in ("localhost", config.host.lower()):
            return True
        return ipaddress.ip_address(name).is_loopback or config.exposure is Exposure.NETWORK
    except ValueError:
        return False
