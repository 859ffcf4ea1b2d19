"""Posting a finished job to its webhook."""

import asyncio
import logging
from collections.abc import Callable
from urllib.parse import urlsplit

import aiohttp
import msgspec

from podllm.endpoint.queue.record import JobRecord
from podllm.errors import InvalidRequest
from podllm.system.retries import Backoff, CallFailed, with_retries
from podllm.system.safe_fetch import HostRule, guarded_session

log = logging.getLogger(__name__)

_TRIES = 3
_TRY_TIMEOUT = aiohttp.ClientTimeout(total=10)


class Webhooks:
    def __init__(self, rule: HostRule, pause: float) -> None:
        self.on_delivered: Callable[[JobRecord], None] = lambda _: None
        self._rule = rule
        self._pause = pause
        self._deliveries: set[asyncio.Task[None]] = set()

    def send(self, job: JobRecord) -> None:
        if job.webhook:
            body = msgspec.json.encode(job.report())
            delivery = asyncio.create_task(self._deliver(job, job.webhook, body))
            self._deliveries.add(delivery)
            delivery.add_done_callback(self._deliveries.discard)

    async def finish(self, timeout: float) -> None:
        if self._deliveries:
            _, late = await asyncio.wait(self._deliveries, timeout=timeout)
            for delivery in late:
                delivery.cancel()
            if late:
                log.warning("The endpoint stops with %d webhooks not delivered.", len(late))
                await asyncio.wait(late)

    async def _deliver(self, job: JobRecord, url: str, body: bytes) -> None:
        # Only the host is logged, since a webhook's path is often its secret.
        name = f"Job {job.id}: the webhook at {urlsplit(url).hostname}"
        backoff = Backoff([self._pause] * (_TRIES - 1))
        try:
            await with_retries(lambda: self._post(url, body), backoff, log_as=name)
        except CallFailed as failure:
            log.warning("%s failed (%s), and is given up.", name, failure)
        else:
            self.on_delivered(job)

    async def _post(self, url: str, body: bytes) -> None:
        """Post once, in a session of its own, so that no receiver holds up another."""
        headers = {"Content-Type": "application/json"}
        try:
            async with (
                guarded_session(self._rule) as session,
                session.post(url, data=body, headers=headers, timeout=_TRY_TIMEOUT) as response,
            ):
                if response.method != "POST":
                    raise CallFailed("a redirect dropped the body")
                if not 200 <= response.status < 300:
                    raise CallFailed(f"status {response.status}")
        except InvalidRequest as refusal:
            raise CallFailed(refusal.message) from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise CallFailed(type(error).__name__) from None
