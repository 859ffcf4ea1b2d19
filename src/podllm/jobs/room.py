"""How many more jobs the engine can start soon. docs/reliability.md has the rules."""

import asyncio
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

LEAST_STRIDE = 32
"""A job's size shows only in the engine, so the batch at most doubles, or grows by this."""
MOST_WIDE_JOBS = 8
"""Jobs of several sequences that may share a full engine before others stay in the queue."""

_CACHE_TO_FILL = 0.9
_GUESSED_TOKENS = 4096
_STEP_SECONDS = 0.02
_LONGEST_READING = 0.05  # Past this the worker is the limit, and more jobs would only wait in it.
_LONGEST_WAY_IN_SECONDS = 1.0
_CEILING_RISE = 0.25
_PEAK_ROUND_TRIPS = 10


@dataclass(frozen=True, slots=True)
class Step:
    """The scheduler's statistics after a step, in sequences."""

    running: int = 0
    waiting: int = 0
    preempted: int = 0
    cache_used: float = 0
    """The share of the KV cache."""


@dataclass(eq=False, slots=True)
class Seat:
    """One job's part of the engine."""

    sequences: int = 0
    taken: float = field(default_factory=time.monotonic)
    since: float = 0
    """When it first reached the engine."""
    has_left: bool = False


current_seat: ContextVar[Seat] = ContextVar("current_seat")


class Room:
    """A job loop says which jobs it took, and the engine what it holds and how each step went."""

    def __init__(self, batch_size: int, cache_tokens: int | None = None, context: int = 1) -> None:
        self.batch_size = batch_size
        self.on_change: Callable[[], None] = lambda: None
        self.round_trip = 0.0
        """Seconds that a poll takes when the queue has jobs."""
        self._guessed_fit = (cache_tokens or math.inf) / min(context, _GUESSED_TOKENS)
        self._step = Step()
        self._ceiling = math.inf
        self._arriving: dict[Seat, asyncio.TimerHandle] = {}
        self._seated = self._wide = self._sequences = 0
        self._leaving_per_second = 0.0
        self._peak = 0.0, 0.0
        """That rate's last height, and when it was noted."""
        self._reading = 0.0
        """Seconds from a poll to the engine, averaged over the last jobs."""

    @property
    def jobs(self) -> int:
        """Those in the engine, or on their way to it."""
        return self._seated + len(self._arriving)

    @property
    def ahead(self) -> float:
        """The jobs that will leave the engine before the poll after this one returns."""
        # Reading a poll's jobs also delays the next poll.
        cycle = self.round_trip + self._reading
        return self._recent_peak() * (2 * cycle + _STEP_SECONDS)

    def free(self) -> int:
        """How many jobs to take now. May be negative."""
        # The last step may still count sequences that have been cancelled since.
        running = min(self._step.running, self._sequences)
        width = self._sequences / self._seated if self._seated else 1
        free = (self._places(running) - self._sequences) / width
        if self._wide:
            # A new job's first sequence goes ahead of other jobs' later ones.
            later, unstarted = self._sequences - self._seated, max(self._seated - running, 0)
            free = max(free, min(MOST_WIDE_JOBS - self._wide, later) - unstarted)
        return round(free + self.ahead) - len(self._arriving)

    def _places(self, running: int) -> int:
        """How many sequences the engine can run."""
        step = self._step
        if step.waiting and self._sequences > running:
            return running
        fit = self._guessed_fit
        if running and step.cache_used:
            fit = running * _CACHE_TO_FILL / step.cache_used
        stride = max(LEAST_STRIDE, running)
        return int(max(1, running, min(self.batch_size, fit, self._ceiling, running + stride)))

    def reserve(self) -> Seat:
        """Keep a place for a job that was just taken, but not for one that is held up."""
        seat, loop = Seat(), asyncio.get_running_loop()
        self._arriving[seat] = loop.call_later(_LONGEST_WAY_IN_SECONDS, self.release, seat)
        return seat

    def release(self, seat: Seat) -> None:
        if timer := self._arriving.pop(seat, None):
            timer.cancel()
            self.on_change()

    @contextmanager
    def holding(self, sequences: int) -> Iterator[None]:
        """The current job has these in the engine, or waiting for their turn."""
        seat = current_seat.get(None) or Seat()
        seat.since = seat.since or time.monotonic()
        if seat in self._arriving:
            reading = min(seat.since - seat.taken, _LONGEST_READING)
            self._reading += (reading - self._reading) / LEAST_STRIDE
        self._resize(seat, sequences)
        self.release(seat)
        try:
            yield
        finally:
            self._resize(seat, -sequences)
            if not seat.sequences and not seat.has_left:
                seat.has_left = True
                self._count_leaving(time.monotonic() - seat.since)
            if not self.jobs:
                self._ceiling = math.inf
            self.on_change()

    def on_step(self, step: Step) -> None:
        self._step = step
        if step.preempted:  # Answers outgrew the cache, and would again in so large a batch.
            self._ceiling = step.running
        self.on_change()

    def _resize(self, seat: Seat, change: int) -> None:
        before, seat.sequences = seat.sequences, seat.sequences + change
        self._sequences += change
        self._seated += (seat.sequences > 0) - (before > 0)
        self._wide += (seat.sequences > 1) - (before > 1)

    def _count_leaving(self, stay: float) -> None:
        # Spread over its stay, or long jobs that end together would look like many short ones.
        span = max(stay, 4 * self.round_trip, _STEP_SECONDS)
        self._ceiling += _CEILING_RISE
        self._change_rate(1 / span)
        asyncio.get_running_loop().call_later(span, self._change_rate, -1 / span)

    def _change_rate(self, change: float) -> None:
        self._leaving_per_second += change
        self._peak = self._recent_peak(), time.monotonic()

    def _recent_peak(self) -> float:
        """Few jobs leave an engine that has run dry, just when it needs many."""
        rate, at = self._peak
        halvings = (time.monotonic() - at) / max(_PEAK_ROUND_TRIPS * self.round_trip, _STEP_SECONDS)
        return max(self._leaving_per_second, rate * math.pow(0.5, halvings))
