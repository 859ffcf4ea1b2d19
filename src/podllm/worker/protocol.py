"""RunPod's worker protocol. It has no documentation, so these are the requests of its SDK."""

import json
from collections import Counter
from typing import Any
from urllib.parse import quote

import aiohttp

from podllm.jobs.service import Job
from podllm.system.freezes import next_thaw, running_time, running_timeout
from podllm.system.retries import Backoff, CallFailed, with_retries
from podllm.worker.runpod_queue import RunPodQueue
from podllm.worker.taken_jobs import read_jobs

EMPTY_POLL_SECONDS = 0.25
"""The least time between polls that bring nothing, in case the queue does not hold them open."""
UPLOAD_PATIENCE = 300.0
"""Seconds for which one upload is tried again."""
FIRST_SILENCE = 10.0
"""Seconds without a reply after which an upload is first sent again."""
POLL_TIMEOUT = 90.0

_SILENCES_FOR_A_SINGLE_TRY = 3
_LOCAL_SILENCE = 86_400.0  # A local socket loses nothing, so no reply there is given up.
_CONNECT_TIMEOUT = aiohttp.ClientTimeout(connect=5)
_KEEP_ALIVE_SECONDS = 4  # Common servers close an idle connection after 5 s or more.
_SLOWEST_BYTES_PER_SECOND = 250_000
_NETWORK_ERRORS = (aiohttp.ClientError, OSError, ValueError)
_NEVER_SENT = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)
# Those above 520 are Cloudflare's, when it could not reach the queue.
_NOT_STORED = frozenset({408, 425, 429, 503, 521, 523, 525, 526, 530})
_UPLOAD_HEADERS = {"charset": "utf-8", "Content-Type": "application/x-www-form-urlencoded"}


class Undelivered(Exception):
    """The queue refused an upload, or stayed out of reach for too long."""


class Unconfirmed(Exception):
    """The queue may or may not have stored a chunk that must not be repeated."""


class QueueClient:
    """The calls of a worker, over connections that are kept open. Make it on the running loop."""

    def __init__(self, queue: RunPodQueue) -> None:
        self._queue = queue
        self.is_local = bool(queue.socket_path)
        self.has_stop_channel = "/job-take/" in queue.take_url
        self._open_calls = Counter[aiohttp.ClientSession]()
        self._open_session()

    async def close(self) -> None:
        for session in [*self._open_calls]:
            await session.close()

    async def take(self, count: int, *, busy: bool) -> list[Job]:
        """Long-poll for up to `count` jobs. Raises `CallFailed`."""
        url = self._queue.take_url
        if count > 1:
            url = _with_query(url.replace("/job-take/", "/job-take-batch/"), f"batch_size={count}")
        # Under FlashBoot the platform says "no job" with a 400.
        body = await self._poll(_with_query(url, f"job_in_progress={busy:d}"), (204, 400))
        return await read_jobs(body) if body else []

    async def jobs_to_stop(self) -> list[str]:
        """Long-poll for the ids of jobs that were cancelled or timed out. Raises `CallFailed`."""
        body = await self._poll(self._queue.take_url.replace("/job-take/", "/job-stop/"), (204,))
        try:
            return [str(job_id) for job_id in json.loads(body or "{}").get("jobsToStop") or []]
        except (ValueError, RecursionError, AttributeError, TypeError):
            raise CallFailed("its answer is no list of jobs") from None

    async def send_chunk(self, job_id: str, body: bytes, *, may_repeat: bool) -> None:
        await self._upload(self._queue.stream_url, "isStream=false", job_id, body, may_repeat)

    async def send_result(self, job_id: str, body: bytes, *, has_stream: bool) -> None:
        query = "isStream=true" if has_stream else "isStream=false"
        await self._upload(self._queue.result_url, query, job_id, body, may_repeat=True)

    async def _poll(self, url: str, empty_statuses: tuple[int, ...]) -> bytes:
        try:
            response, body = await self._call("GET", url, POLL_TIMEOUT)
        except _NETWORK_ERRORS as error:
            if type(error) is TimeoutError:  # Ours. A timeout in connecting is a subclass.
                return b""
            raise CallFailed(type(error).__name__) from None
        if response.status in empty_statuses:
            return b""
        if response.status >= 300:
            raise CallFailed(f"HTTP {response.status}", response.headers.get("Retry-After"))
        return body

    async def _upload(
        self, template: str, query: str, job_id: str, body: bytes, may_repeat: bool
    ) -> None:
        """Post `body`, with retries. Raises `Undelivered`, or `Unconfirmed` unless `may_repeat`."""
        url = _with_query(template.replace("$ID", quote(job_id, safe="")), query)
        silence = _LOCAL_SILENCE if self.is_local else FIRST_SILENCE
        silence *= 1 if may_repeat else _SILENCES_FOR_A_SINGLE_TRY
        silence += len(body) / _SLOWEST_BYTES_PER_SECOND
        headers = {**_UPLOAD_HEADERS, "X-Request-ID": job_id}

        async def post() -> None:
            nonlocal silence
            try:
                response, _ = await self._call("POST", url, silence, data=body, headers=headers)
            except _NETWORK_ERRORS as error:
                reason, retry_after = type(error).__name__, None
                may_be_stored = not isinstance(error, _NEVER_SENT)
                if type(error) is TimeoutError:
                    silence *= 2  # So that a queue that is only slow gets time to reply.
            else:
                if response.status < 300:
                    return
                reason, retry_after = f"HTTP {response.status}", response.headers.get("Retry-After")
                may_be_stored = response.status not in _NOT_STORED
                if may_be_stored and response.status < 500:
                    raise Undelivered(reason)
            if may_be_stored and not may_repeat:
                raise Unconfirmed(reason)
            raise CallFailed(reason, retry_after, UPLOAD_PATIENCE)

        try:
            await with_retries(post, Backoff(clock=running_time), log_as=f"An upload for {job_id}")
        except CallFailed as failure:
            raise Undelivered(f"{failure}, after trying for {UPLOAD_PATIENCE:g} s") from None

    async def _call(
        self, method: str, url: str, seconds: float, **options: Any
    ) -> tuple[aiohttp.ClientResponse, bytes]:
        """Make one request, on no connection that is older than the last freeze."""
        if next_thaw() is not self._session_expiry:
            self._open_session()
        session = self._session
        self._open_calls[session] += 1
        try:
            async with running_timeout(seconds), session.request(method, url, **options) as reply:
                return reply, await reply.read()
        finally:
            self._open_calls[session] -= 1
            for old in self._open_calls.keys() - {self._session}:
                if self._open_calls.get(old) == 0:
                    del self._open_calls[old]
                    await old.close()

    def _open_session(self) -> None:
        connector = (
            aiohttp.UnixConnector(self._queue.socket_path, limit=0)
            if self._queue.socket_path
            else aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS)
        )
        self._session = aiohttp.ClientSession(
            connector=connector, headers=self._queue.headers, timeout=_CONNECT_TIMEOUT
        )
        self._session_expiry = next_thaw()
        self._open_calls[self._session] = 0


def _with_query(url: str, query: str) -> str:
    return f"{url}{'&' if '?' in url else '?'}{query}"
