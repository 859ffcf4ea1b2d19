"""HTTP calls that outlast rate limits, cold starts and broken connections."""

import asyncio
import contextlib
import json
import math
import re
import time
from functools import cached_property
from typing import Any, Self

import aiohttp

from podllm.client.cancels import WORKER_HEADER, Cancels, JobAddress
from podllm.client.rate_limits import Pacer
from podllm.client.target import Target
from podllm.errors import InvalidRequest, PodllmError, ServerError, StartupError, read_error
from podllm.system.retries import Backoff, CallFailed, with_retries

# Seconds for which a call is repeated, by the reason that it failed.
BUSY_PATIENCE = 1200.0
OUTAGE_PATIENCE = 60.0
FIRST_CONTACT_PATIENCE = 3.0

_BUSY_STATUSES = (429, 502, 503, 504, 524)
# A load balancer says these with status 400.
_NO_WORKER = re.compile(rb"no workers available|timed out waiting for worker|worker_timeout", re.I)
_STAYS_WARM = 5.0
"""Seconds for which a worker that has answered is taken to be up: RunPod's usual idle timeout."""
_NEVER_SENT = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)
READ_TIMEOUT = 120.0
LOAD_BALANCER_HOLD = 300.0
"""Seconds for which a cold load balancer says nothing."""


class Transport:
    """An HTTP session with one endpoint.

    With `relaying`, it serves callers who have timeouts and retries of their own: it waits for a
    worker without limit, and never repeats a submission that may have made a job.
    """

    def __init__(self, target: Target, *, relaying: bool = False) -> None:
        self.target = target
        self._relaying = relaying
        self.cancels = Cancels(target)
        self.is_paced = not target.socket_path
        """False once the endpoint is known to be podllm's own, which has no rate limits."""
        self.has_status_sync = True
        self._pacer = Pacer()
        self._has_answered = False
        self._answered_at: float | None = None
        self._name = "The local engine" if target.socket_path else target.url

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        path, key = self.target.socket_path, self.target.api_key
        # No limit, or a cancel would wait behind the polls of the jobs that it is to end.
        connector = aiohttp.UnixConnector(path, limit=0) if path else aiohttp.TCPConnector(limit=0)
        headers = {"Content-Type": "application/json"}
        if key:
            headers["Authorization"] = f"Bearer {key}"
        silence = READ_TIMEOUT + LOAD_BALANCER_HOLD * self.target.is_load_balancer
        timeout = aiohttp.ClientTimeout(sock_connect=20, sock_read=silence)
        return aiohttp.ClientSession(connector=connector, headers=headers, timeout=timeout)

    async def call(
        self, method: str, path: str, body: bytes | None = None, **options: Any
    ) -> dict[str, Any]:
        """Like `fetch`, but parse the answer, which must be a JSON object."""
        content = await self.fetch(method, path, body, **options)
        with contextlib.suppress(ValueError):
            if isinstance(answer := json.loads(content), dict):
                return answer
        raise InvalidRequest(
            f"{self._name} is not RunPod's API: it answered {content[:80]!r}.", "endpoint", 404
        )

    async def fetch(
        self,
        method: str,
        path: str,
        body: bytes | None = None,
        *,
        stop: asyncio.Event | None = None,
        job: JobAddress | None = None,
        once: bool = False,
    ) -> bytes:
        """Return the answer, or raise an error whose code is the HTTP status.

        `stop` ends the retries but, unlike a cancel, lets the request in flight finish.
        All calls about one `job` go to the worker that answered the first.
        """
        stopped = stop or asyncio.Event()
        route = re.split(r"[/?]", path)[1]

        async def sleep(seconds: float) -> None:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(stopped.wait(), seconds)

        def is_exempt() -> bool:
            return stopped.is_set() or not self.is_paced

        async def attempt() -> bytes:
            async with self._pacer.turn(route if self.is_paced else "", is_exempt):
                if stopped.is_set():
                    raise ServerError("The call was given up.")
                return await self._attempt(method, path, body, job)

        if body is not None:
            await self.wake(stop)
        try:
            return await with_retries(attempt, Backoff(tries=1) if once else None, sleep=sleep)
        except CallFailed as failure:
            raise failure.__cause__ or failure from None

    async def close(self) -> None:
        """Wait for the cancels under way, and close the sockets. A later call opens new ones."""
        try:
            await self.cancels.finish()
        finally:
            self.cancels.report()
            session, self._pacer = self._session, Pacer()
            del self._session
            await session.close()

    async def wake(self, stop: asyncio.Event | None = None) -> None:
        """Wait for a cold load balancer's worker with a call that starts no job if it is cut."""
        is_warm = self._answered_at and time.monotonic() - self._answered_at < _STAYS_WARM
        if self.target.is_load_balancer and not is_warm:
            await self.fetch("GET", "/ping", stop=stop)

    async def _attempt(
        self, method: str, path: str, body: bytes | None, job: JobAddress | None
    ) -> bytes:
        if error := self.target.why_gone():
            raise error
        url, proxy = self.target.url + path, self.target.proxy
        headers = {WORKER_HEADER: f"strict {job.worker}"} if job and job.worker else None
        # On any other route a job has no id until it ends, and may outlive the call.
        at_most_once = body is not None and (path != "/run" or self._relaying)
        try:
            async with self._session.request(
                method, url, data=body, headers=headers, proxy=proxy
            ) as response:
                content = await response.read()
        except (aiohttp.ClientError, OSError) as cause:
            reason = str(cause) or type(cause).__name__
            error = ServerError(f"{self._name} cannot be reached: {reason}", code=502)
            if at_most_once and not isinstance(cause, _NEVER_SENT):
                raise _not_repeated(error) from None
            known = self._has_answered or self.target.socket_path
            patience = OUTAGE_PATIENCE if known else FIRST_CONTACT_PATIENCE
            raise CallFailed(error.message, patience=patience) from error
        self._has_answered = True
        if response.headers.get("Server") == "podllm" and not self.target.is_load_balancer:
            self.is_paced = False
        if response.status == 200:
            self._answered_at = time.monotonic()
            if job:
                job.worker = job.worker or response.headers.get(WORKER_HEADER)
            return content
        error = self._explain(response.status, content)
        if not isinstance(error, ServerError):
            raise error
        if at_most_once and response.status >= 500:
            raise _not_repeated(error)
        patience = BUSY_PATIENCE if error.code in _BUSY_STATUSES else OUTAGE_PATIENCE
        if self._relaying and _NO_WORKER.search(content):
            patience = math.inf
        raise CallFailed(error.message, response.headers.get("Retry-After"), patience) from error

    def _explain(self, status: int, content: bytes) -> PodllmError:
        said = read_error(content)
        if isinstance(said, StartupError):
            return said
        message = f"{self._name} answered HTTP {status}: {said.message[:1000].strip()}"
        if status in (401, 403):
            advice = f"The key (api_key or {self.target.key_variable}) is missing or wrong."
            return InvalidRequest(f"{advice} {message}", "api_key", status)
        if status == 404:
            return InvalidRequest(f"No such endpoint. {message}", "endpoint", status)
        if status == 400 and _NO_WORKER.search(content):
            return ServerError(message, code=503)
        if status >= 500 or status in (408, 429):
            return ServerError(message, code=status)
        return InvalidRequest(message, said.param, status)


def _not_repeated(error: PodllmError) -> ServerError:
    advice = "Its job may still run and be billed, so the call was not repeated."
    return ServerError(f"{error.message.rstrip('.: ')}. {advice}", code=error.code)
