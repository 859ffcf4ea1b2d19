"""Keeps the calls to each route under RunPod's limits, which hold for a whole endpoint."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

WINDOW = 10.0
"""The seconds over which RunPod counts."""
_SHARE = 0.9  # The rest is for other callers, and for calls that the network delays.
_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class RateLimit:
    calls: int
    at_once: int
    slices: int = 10
    """The window is spent in so many equal parts, so that no poll waits for all of it."""


CANCEL = RateLimit(100, 20, slices=1)
_LIMITS = {
    "run": RateLimit(1000, 200),
    "cancel": CANCEL,
    **dict.fromkeys(("runsync", "status", "stream", "openai"), RateLimit(2000, 400)),
}


class _Route:
    def __init__(self, limit: RateLimit) -> None:
        self.in_flight = asyncio.Semaphore(int(limit.at_once * _SHARE))
        self.queue_lock = asyncio.Lock()
        self.period = WINDOW / limit.slices
        self.starts: deque[float] = deque(maxlen=int(limit.calls * _SHARE / limit.slices))

    def seconds_to_wait(self) -> float:
        is_full = len(self.starts) == self.starts.maxlen
        return self.starts[0] + self.period - time.monotonic() if is_full else 0


class Pacer:
    """Gives calls their turns, in the order in which they ask."""

    def __init__(self) -> None:
        self._routes = {name: _Route(limit) for name, limit in _LIMITS.items()}
        # RunPod states no limit for it, and it is a waiting /status.
        self._routes["status-sync"] = self._routes["status"]

    @asynccontextmanager
    async def turn(self, route_name: str, is_exempt: Callable[[], bool]) -> AsyncIterator[None]:
        """Wait until the route may be called. An exempt call neither waits nor is counted."""
        if not (route := self._routes.get(route_name)):
            yield
            return
        async with route.in_flight:
            async with route.queue_lock:
                while not is_exempt() and (seconds := route.seconds_to_wait()) > 0:
                    await asyncio.sleep(min(seconds, _POLL_SECONDS))
                if not is_exempt():
                    route.starts.append(time.monotonic())
            yield
