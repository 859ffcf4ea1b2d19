"""Time that leaves out freezes.

FlashBoot stops all of a worker's processes for minutes while the system's clock goes on. An
ordinary timer then fires at the thaw, before the replies that came meanwhile have been read.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from contextvars import Context
from functools import lru_cache, partial
from typing import Any

_TICK_SECONDS = 0.25
_SHORTEST_FREEZE = 2.0
_SECONDS_TO_READ = 0.1
"""What the event loop gets to read a reply that has arrived, before it counts as missing."""


class _Clock:
    """Ticks on an event loop, and takes a long gap between two readings for a freeze."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.thaw: asyncio.Future[None] = loop.create_future()
        self.frozen_seconds = 0.0
        self.read_at = time.monotonic()
        self._loop = loop
        self._tick()

    def read(self) -> None:
        before, self.read_at = self.read_at, time.monotonic()
        if self.read_at - before > _SHORTEST_FREEZE:
            self.frozen_seconds += self.read_at - before
            self.thaw.set_result(None)
            self.thaw = self._loop.create_future()

    def _tick(self) -> None:
        self.read()
        self._loop.call_later(_TICK_SECONDS, self._tick, context=Context())


_clock_of = lru_cache(_Clock)


def _read_clock() -> _Clock:
    clock = _clock_of(asyncio.get_running_loop())
    clock.read()
    return clock


def running_time() -> float:
    """`time.monotonic()`, less the time for which the running event loop has been frozen."""
    clock = _read_clock()
    return clock.read_at - clock.frozen_seconds


def next_thaw() -> asyncio.Future[None]:
    """A future that is done once the next freeze has ended. It is shared, so never cancel it."""
    return _read_clock().thaw


async def wait_unless_frozen(call: asyncio.Task[Any]) -> None:
    """Wait for a call, but not past a freeze, in which its connection may have died silently."""
    await asyncio.wait([call, next_thaw()], return_when=asyncio.FIRST_COMPLETED)
    if not call.done():
        await asyncio.wait([call], timeout=_SECONDS_TO_READ)


class RunningTimer:
    """`loop.call_later`, in running time."""

    def __init__(self, seconds: float, callback: Callable[..., object], *args: Any) -> None:
        self._due, call = running_time() + seconds, partial(callback, *args)
        self._handle = asyncio.get_running_loop().call_later(seconds, self._check, call)

    def cancel(self) -> None:
        self._handle.cancel()

    def _check(self, callback: Callable[[], object]) -> None:
        if (left := self._due - running_time()) > 0:
            self._handle = asyncio.get_running_loop().call_later(left, self._check, callback)
        else:
            callback()


@asynccontextmanager
async def running_timeout(seconds: float) -> AsyncIterator[None]:
    """`asyncio.timeout`, in running time."""
    loop = asyncio.get_running_loop()
    async with asyncio.timeout(None) as timeout:
        timer = RunningTimer(seconds, lambda: timeout.reschedule(loop.time() + _SECONDS_TO_READ))
        try:
            yield
        finally:
            timer.cancel()
