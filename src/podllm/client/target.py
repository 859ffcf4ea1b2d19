"""Where an endpoint is, and how to reach it."""

import re
import urllib.request
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from podllm.errors import InvalidRequest, PodllmError

RUNPOD_URL = "https://api.runpod.ai/v2"
_LOAD_BALANCER_DOMAIN = ".api.runpod.ai"
_ON_RUNPOD = re.compile(r"https://([\w-]+\.)?api\.runpod\.ai(:443)?(/|$)", re.IGNORECASE)
# RunPod's console shows an endpoint's URL with one of these at its end.
_ROUTE = re.compile(r"(/run|/runsync|/health|/openai/v1|/openai|/v1)?/*$")


@dataclass(frozen=True)
class Target:
    url: str
    api_key: str | None = field(default=None, repr=False)
    proxy: str | None = field(default=None, repr=False)
    socket_path: str | None = None
    why_gone: Callable[[], PodllmError | None] = lambda: None
    """Set once nothing will ever answer again, which only a local engine can know."""
    is_load_balancer: bool = False
    key_variable: str = "PODLLM_API_KEY"
    """The variable whose key may be sent to this URL."""


def find_target(endpoint: str, api_key: str | None, environ: Mapping[str, str]) -> Target:
    """Resolve an endpoint's id or URL, and its key, without calling it.

    The account's key goes only to RunPod, or to what the user has configured in its place.
    """
    base_url = (environ.get("RUNPOD_ENDPOINT_BASE_URL") or RUNPOD_URL).rstrip("/")
    url = _url((endpoint or "").strip(), base_url)
    on_runpod = _ON_RUNPOD.match(url)
    is_accounts = on_runpod or f"{url}/".startswith(f"{base_url}/")
    variable = "RUNPOD_API_KEY" if is_accounts else "PODLLM_API_KEY"
    key = (api_key or environ.get(variable, "")).strip().removeprefix("Bearer ")
    if not key and on_runpod:
        raise InvalidRequest("RunPod needs a key: give api_key or set RUNPOD_API_KEY.", "api_key")
    if not (key.isascii() and key.isprintable()):
        raise InvalidRequest("The API key holds a character that no key has.", "api_key")
    is_load_balancer = str(urlsplit(url).hostname).endswith(_LOAD_BALANCER_DOMAIN)
    return Target(
        url, key or None, _proxy(url), is_load_balancer=is_load_balancer, key_variable=variable
    )


def _url(endpoint: str, base_url: str) -> str:
    is_id = re.fullmatch(r"[\w-]+", endpoint, re.ASCII)
    url = f"{base_url}/{endpoint}" if is_id else endpoint
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or parts.query or parts.username:
        raise InvalidRequest(
            f"The endpoint must be an id, or a URL such as http://127.0.0.1:8000, got {url!r}.",
            "endpoint",
        )
    path = parts.path if is_id else _ROUTE.sub("", parts.path)
    return f"{parts.scheme}://{parts.netloc}{path}"


def _proxy(url: str) -> str | None:
    # aiohttp's own `trust_env` also reads .netrc, whose password would clash with the key.
    parts = urlsplit(url)
    if parts.hostname in ("localhost", "127.0.0.1", "::1"):
        return None
    proxy = urllib.request.getproxies().get(parts.scheme)
    return proxy if proxy and not urllib.request.proxy_bypass(parts.netloc) else None
