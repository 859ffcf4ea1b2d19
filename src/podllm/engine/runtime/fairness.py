"""Shares the engine's batch between jobs. vLLM alone serves first come, first served."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import asynccontextmanager

_PATIENCE_SECONDS = 2


class BatchSlots:
    """A job's first request never waits. Its later ones take turns with other jobs' for slots.

    An eighth of the batch stays free, so a new job need not wait for a long answer to end.
    """

    def __init__(self, batch_size: int) -> None:
        self.capacity = batch_size - batch_size // 8
        self._taken: Counter[Hashable] = Counter()
        self._total = 0
        self._waiting: dict[Hashable, deque[tuple[int, asyncio.Future[None]]]] = {}

    @property
    def free(self) -> int:
        return self.capacity - self._total

    @asynccontextmanager
    async def taken(self, job: Hashable, count: int) -> AsyncIterator[int]:
        """Hold `count` slots for a job, and yield how many others it holds."""
        if not self._taken[job] or (not self._waiting and count <= self.free):
            self._take(job, count)
        else:
            await self._wait(job, count)
        try:
            yield self._taken[job] - count
        finally:
            self._give_back(job, count)

    async def _wait(self, job: Hashable, count: int) -> None:
        turn = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(job, deque()).append((count, turn))
        self._admit()
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self._give_back(job, count)
            raise

    def _take(self, job: Hashable, count: int) -> None:
        self._taken[job] += count
        self._total += count

    def _give_back(self, job: Hashable, count: int) -> None:
        self._take(job, -count)
        if not self._taken[job]:
            del self._taken[job]
        self._admit()

    def _admit(self) -> None:
        while self._waiting:
            job = min(self._waiting, key=self._taken.__getitem__)
            count, turn = self._waiting[job][0]
            if not turn.cancelled():
                if self._taken[job] and count > self.free:
                    return
                self._take(job, count)
                turn.set_result(None)
            self._waiting[job].popleft()
            if not self._waiting[job]:
                del self._waiting[job]


class AdapterSlots:
    """Lets in sequences of only as many adapters as a step can hold, and has adapters take turns.

    For each adapter that waits, the one that has run longest takes no new sequences, and so makes
    way. In case its sequences are long, one more stops for each `_PATIENCE_SECONDS` of waiting.
    """

    def __init__(self, capacity: int, on_wait: Callable[[], None]) -> None:
        self._capacity, self._on_wait = capacity, on_wait
        self._running: dict[Hashable, dict[asyncio.Event, float]] = {}
        self._waiting: dict[Hashable, dict[asyncio.Event, float]] = {}
        """Each adapter's sequences, with the time at which they came."""

    @asynccontextmanager
    async def taken(self, adapter: Hashable) -> AsyncIterator[None]:
        self._waiting.setdefault(adapter, {})[turn := asyncio.Event()] = time.monotonic()
        self._admit()
        try:
            if not turn.is_set():
                self._on_wait()
                await turn.wait()
            yield
        finally:
            adapters = self._running if turn.is_set() else self._waiting
            del adapters[adapter][turn]
            if not adapters[adapter]:
                del adapters[adapter]
                self._admit()

    def _admit(self) -> None:
        waits, now = [], time.monotonic()
        for adapter in [adapter for adapter in self._waiting if adapter not in self._running]:
            if len(self._running) < self._capacity:
                self._start(adapter)
            else:
                waits.append(now - next(iter(self._waiting[adapter].values())))
        making_way = len(waits) + int(max(waits, default=0) / _PATIENCE_SECONDS)
        for adapter in self._waiting.keys() & list(self._running)[making_way:]:
            self._start(adapter)

    def _start(self, adapter: Hashable) -> None:
        self._running.setdefault(adapter, {}).update(turns := self._waiting.pop(adapter))
        for turn in turns:
            turn.set()
