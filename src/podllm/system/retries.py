"""Trying a failed call again."""

import asyncio
import logging
import math
import random
import re
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import TypeVar

T = TypeVar("T")
log = logging.getLogger(__name__)

_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 4.0
_LONGEST_RETRY_AFTER = 60.0


class CallFailed(Exception):
    """A call that may succeed later. It is given up `patience` seconds after its first try.

    `retry_after` is seconds, or that header's text, which is followed for a minute at most.
    """

    def __init__(
        self, reason: str, retry_after: str | float | None = None, patience: float = math.inf
    ) -> None:
        super().__init__(reason)
        if isinstance(retry_after, str):
            retry_after = min(_seconds(retry_after), _LONGEST_RETRY_AFTER)
        self.retry_after = retry_after or 0.0
        self.patience = patience


@dataclass
class Backoff:
    """The pauses between one call's tries.

    Unless `pauses` lists them, they double, with jitter so that workers do not retry in step.
    """

    pauses: Sequence[float] | None = None
    tries: float = math.inf
    failures: int = 0
    clock: Callable[[], float] = time.monotonic

    def __post_init__(self) -> None:
        self.began = self.clock()

    @property
    def is_last_try(self) -> bool:
        return self.failures >= (self.tries - 1 if self.pauses is None else len(self.pauses))

    def after(self, failure: CallFailed) -> float:
        """Return the seconds to wait, or raise `failure` when no try is left."""
        if self.is_last_try or self.clock() - self.began >= failure.patience:
            raise failure
        most = min(_FIRST_PAUSE * 2 ** min(self.failures, 16), _LONGEST_PAUSE)
        pause = self.pauses[self.failures] if self.pauses else random.uniform(most / 2, most)
        self.failures += 1
        return failure.retry_after + pause

    def reset(self) -> None:
        self.failures = 0


async def with_retries(
    attempt: Callable[[], Awaitable[T]],
    backoff: Backoff | None = None,
    *,
    log_as: str | None = None,
    sleep: Callable[[float], Awaitable[None]] = asyncio.sleep,
) -> T:
    """Repeat `attempt` while it raises `CallFailed`. The last failure is raised."""
    backoff = backoff or Backoff()
    while True:
        try:
            return await attempt()
        except CallFailed as failure:
            pause = backoff.after(failure)
            if log_as:
                log.warning("%s failed (%s); next try in %.1f s.", log_as, failure, pause)
        await sleep(pause)


def with_blocking_retries(attempt: Callable[[], T], backoff: Backoff) -> T:
    """`with_retries`, where there is no event loop."""
    while True:
        try:
            return attempt()
        except CallFailed as failure:
            time.sleep(backoff.after(failure))


def wait_asked_by(headers: Mapping[str, str]) -> float:
    """Seconds, by `Retry-After` or by a `RateLimit` quota with nothing left (`r=0;t=SECONDS`)."""
    quotas = [
        dict(re.findall(r"\b([rt])=(\d+)", one)) for one in headers.get("RateLimit", "").split(",")
    ]
    resets = [float(quota.get("t", 0)) for quota in quotas if quota.get("r") == "0"]
    return max([_seconds(headers.get("Retry-After", "")), *resets])


def _seconds(retry_after: str) -> float:
    """Read a `Retry-After` header: seconds or a date. Anything else means no wait."""
    try:
        return max(0.0, float(retry_after))
    except ValueError:
        try:
            return max(0.0, parsedate_to_datetime(retry_after).timestamp() - time.time())
        except (ValueError, OverflowError):
            return 0.0
