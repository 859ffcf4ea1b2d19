"""Calls to RunPod's management API, which outlast its rate limits and short outages."""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from typing import Any, Self

import aiohttp

from podllm.client.target import find_target
from podllm.errors import InvalidRequest, ServerError
from podllm.system.retries import Backoff, CallFailed, with_retries

Json = dict[str, Any]

RUNPOD_API = "https://api.runpod.io"
URL_VARIABLE = "RUNPOD_API_BASE_URL"
# Seconds for which a call is repeated, by the reason that it failed.
OUTAGE_PATIENCE = 15.0
RATE_LIMIT_PATIENCE = 130.0

_CALL = aiohttp.ClientTimeout(total=60, sock_connect=10)
_STREAM = aiohttp.ClientTimeout(sock_connect=10)
_ADVICE = {
    401: "RUNPOD_API_KEY is wrong or has been revoked. ",
    403: "RUNPOD_API_KEY may not do this; give it read and write access in RunPod's settings. ",
}


class OutcomeUnknown(ServerError):
    """A POST failed in a way that leaves open whether it took effect."""


class _RateLimited(CallFailed):
    """The call had no effect, so that even a POST may be repeated."""


def _is_half_redirected(environ: Mapping[str, str]) -> bool:
    """Whether jobs go to a test server, while endpoints would be made and billed on RunPod."""
    jobs = environ.get("RUNPOD_ENDPOINT_BASE_URL")
    return bool(jobs and "//api.runpod.ai/" not in jobs and not environ.get(URL_VARIABLE))


def has_account(environ: Mapping[str, str]) -> bool:
    return bool(environ.get("RUNPOD_API_KEY", "").strip()) and not _is_half_redirected(environ)


class Api:
    """A session with the account of RUNPOD_API_KEY, inside an `async with` block."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        url = environ.get(URL_VARIABLE) or RUNPOD_API
        if _is_half_redirected(environ):
            raise InvalidRequest(
                f"RUNPOD_ENDPOINT_BASE_URL sends jobs elsewhere, so set {URL_VARIABLE} too. "
                f"RunPod's own is {RUNPOD_API}."
            )
        if not url.startswith(("http://", "https://")):
            raise InvalidRequest(f"{URL_VARIABLE} must be a URL like {RUNPOD_API}, got {url!r}.")
        if not has_account(environ):
            raise InvalidRequest("Set RUNPOD_API_KEY to a key from RunPod's console.")
        key = environ["RUNPOD_API_KEY"]
        self._target = find_target(url.rstrip("/").removesuffix("/v2"), key, environ)

    async def __aenter__(self) -> Self:
        key = {"Authorization": f"Bearer {self._target.api_key}"}
        self._session = aiohttp.ClientSession(headers=key, proxy=self._target.proxy)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def call(self, method: str, path: str, body: Json | None = None, **query: str) -> Json:
        """Call with retries. A refusal raises `InvalidRequest`, whose code is the HTTP status."""

        async def attempt() -> Json:
            try:
                async with self._request(method, path, _CALL, json=body, params=query) as reply:
                    return self._read(await reply.read())
            except CallFailed as failure:
                if method == "POST" and not isinstance(failure, _RateLimited):
                    raise OutcomeUnknown(str(failure)) from None
                raise

        try:
            return await with_retries(attempt)
        except CallFailed as failure:
            raise ServerError(str(failure)) from None

    async def list(self, path: str, key: str, **query: str) -> list[Json]:
        """Return the items of every page."""
        items: list[Json] = []
        while True:
            page = await self.call("GET", path, None, **query)
            if not isinstance(page.get(key), list):
                raise ServerError(f"{self._target.url}{path} answered with no list of {key}.")
            items += page[key]
            paging = page.get("pagination") or {}
            if not paging.get("hasNextPage"):
                return items
            if paging.get("nextCursor") in (None, query.get("cursor")):
                raise ServerError(f"{self._target.url}{path} gives no way to its next page.")
            query["cursor"] = paging["nextCursor"]

    async def events(self, path: str, **query: str) -> AsyncGenerator[Json | None, None]:
        """Yield server-sent events, after a None for each connection. A broken stream resumes."""
        resume: dict[str, str] = {}
        backoff = Backoff()
        while True:
            failure, connected = CallFailed("The stream ended."), False
            try:
                async with self._request("GET", path, _STREAM, params=query, headers=resume) as sse:
                    connected = True
                    yield None
                    async for line in sse.content:
                        field, _, value = line.decode(errors="replace").partition(":")
                        if field == "id":
                            resume["Last-Event-ID"] = value.strip()
                        elif field == "data":
                            backoff.reset()
                            yield self._read(value.encode())
            except CallFailed as broken:
                failure = broken
            if connected:
                backoff.began = time.monotonic()
            try:
                await asyncio.sleep(backoff.after(failure))
            except CallFailed:
                raise ServerError(str(failure)) from None

    @contextlib.asynccontextmanager
    async def _request(
        self, method: str, path: str, timeout: aiohttp.ClientTimeout, **options: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with self._session.request(
                method, self._target.url + path, timeout=timeout, read_bufsize=2**22, **options
            ) as response:
                if not response.ok:
                    raise _failure(f"{method} {path}", response, await response.read())
                yield response
        except (aiohttp.ClientError, OSError) as cause:
            reason = str(cause) or type(cause).__name__
            message = f"{self._target.url} cannot be reached: {reason}"
            raise CallFailed(message, patience=OUTAGE_PATIENCE) from None

    def _read(self, content: bytes) -> Json:
        with contextlib.suppress(ValueError):
            if isinstance(answer := json.loads(content or b"{}"), dict):
                return answer
        raise ServerError(f"{self._target.url} is not RunPod's API: it answered {content[:80]!r}.")


def _failure(call: str, response: aiohttp.ClientResponse, body: bytes) -> Exception:
    try:
        problem = json.loads(body)
        said = "; ".join([problem["detail"], *(problem.get("errors") or [])])
    except (ValueError, LookupError, TypeError):
        said = body[:200].decode(errors="replace").strip()
    status = response.status
    message = f"{_ADVICE.get(status, '')}RunPod answered {call} with HTTP {status}: {said}"
    if status < 500 and status not in (408, 429):
        return InvalidRequest(message, code=status)
    kind, patience = (
        (_RateLimited, RATE_LIMIT_PATIENCE) if status == 429 else (CallFailed, OUTAGE_PATIENCE)
    )
    return kind(message, response.headers.get("Retry-After"), patience)
