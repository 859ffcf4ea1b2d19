"""RunPod's worker protocol. It has no documentation, so these are the requests of its SDK."""

import asyncio
import json
from urllib.parse import quote

import aiohttp

from podllm.jobs.service import Job
from podllm.system.retries import CallFailed, with_retries
from podllm.worker.runpod_queue import RunPodQueue
from podllm.worker.taken_jobs import read_jobs

EMPTY_POLL_SECONDS = 0.25
"""The least time between polls that bring nothing, in case the queue does not hold them open."""
UPLOAD_PATIENCE = 300.0
"""Seconds for which one upload is tried again."""
FIRST_SILENCE = 10.0
"""Seconds without a reply after which an upload is first sent again."""

_POLL_TIMEOUT = aiohttp.ClientTimeout(total=90)
_SLOWEST_BYTES_PER_SECOND = 250_000
_NETWORK_ERRORS = (aiohttp.ClientError, OSError, ValueError)
_WORTH_A_RETRY = frozenset({408, 425, 429, *range(500, 600)})
_UPLOAD_HEADERS = {"charset": "utf-8", "Content-Type": "application/x-www-form-urlencoded"}


class Undelivered(Exception):
    """The queue refused an upload, or stayed out of reach for too long."""


class QueueClient:
    """The calls of a worker, over connections that are kept open. Make it on the running loop."""

    def __init__(self, queue: RunPodQueue) -> None:
        self._queue = queue
        self.has_stop_channel = "/job-take/" in queue.take_url
        connector = (
            aiohttp.UnixConnector(queue.socket_path, limit=0)
            if queue.socket_path
            else aiohttp.TCPConnector(limit=0, keepalive_timeout=60)
        )
        self._session = aiohttp.ClientSession(
            connector=connector, headers=queue.headers, timeout=aiohttp.ClientTimeout(total=None)
        )

    async def close(self) -> None:
        await self._session.close()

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

    async def send_chunk(self, job_id: str, body: bytes) -> None:
        await self._upload(self._queue.stream_url, "isStream=false", job_id, body)

    async def send_result(self, job_id: str, body: bytes, *, has_stream: bool) -> None:
        query = "isStream=true" if has_stream else "isStream=false"
        await self._upload(self._queue.result_url, query, job_id, body)

    async def _poll(self, url: str, empty_statuses: tuple[int, ...]) -> bytes:
        try:
            async with self._session.get(url, timeout=_POLL_TIMEOUT) as response:
                body = await response.read()
        except TimeoutError:
            return b""
        except _NETWORK_ERRORS as error:
            raise CallFailed(type(error).__name__) from None
        if response.status in empty_statuses:
            return b""
        if response.status >= 300:
            raise CallFailed(f"HTTP {response.status}", response.headers.get("Retry-After"))
        return body

    async def _upload(self, template: str, query: str, job_id: str, body: bytes) -> None:
        """Post `body`, with retries. Raises `Undelivered`."""
        url = _with_query(template.replace("$ID", quote(job_id, safe="")), query)
        silence = FIRST_SILENCE + len(body) / _SLOWEST_BYTES_PER_SECOND
        headers = {**_UPLOAD_HEADERS, "X-Request-ID": job_id}

        async def post() -> None:
            nonlocal silence
            # A local socket loses nothing, so sending again could only repeat a chunk.
            timeout = asyncio.timeout(None if self._queue.socket_path else silence)
            try:
                async with timeout, self._session.post(url, data=body, headers=headers) as response:
                    await response.read()
            except _NETWORK_ERRORS as error:
                if timeout.expired():
                    silence *= 2  # So that a queue that is only slow gets time to reply.
                raise CallFailed(type(error).__name__, patience=UPLOAD_PATIENCE) from None
            if response.status in _WORTH_A_RETRY:
                retry_after = response.headers.get("Retry-After")
                raise CallFailed(f"HTTP {response.status}", retry_after, UPLOAD_PATIENCE)
            if response.status >= 300:
                raise Undelivered(f"HTTP {response.status}")

        try:
            await with_retries(post, log_as=f"An upload for {job_id}")
        except CallFailed as failure:
            raise Undelivered(f"{failure}, after trying for {UPLOAD_PATIENCE:g} s") from None


def _with_query(url: str, query: str) -> str:
    return f"{url}{'&' if '?' in url else '?'}{query}"
