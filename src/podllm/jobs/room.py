"""How many more jobs the engine can start soon. docs/development/internals.md has the rules."""

import asyncio
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

MIN_RAMP_STEP = 32
"""The batch at most doubles, or grows by this, since a job's size shows only in the engine."""
MAX_WIDE_JOBS = 8
"""Jobs of several sequences that may share a full engine before others stay in the queue."""

_CACHE_TO_FILL = 0.9
_GUESSED_TOKENS = 4096
_STEP_SECONDS = 0.02
_MAX_READ_SECONDS = 0.05  # Past this the worker is the limit, and more jobs would only wait in it.
_RESERVATION_SECONDS = 1.0
_CEILING_RISE = 0.25
_PEAK_ROUND_TRIPS = 10


@dataclass(frozen=True, slots=True)
class StepStats:
    """The scheduler's statistics after a step, in sequences."""

    running: int = 0
    waiting: int = 0
    preempted: int = 0
    cache_used: float = 0
    """The share of the KV cache."""


@dataclass(eq=False, slots=True)
class Reservation:
    """One job's part of the engine."""

    sequences: int = 0
    taken: float = field(default_factory=time.monotonic)
    since: float = 0
    """When it first reached the engine."""
    completed: bool = False


current_reservation: ContextVar[Reservation] = ContextVar("current_reservation")


class Room:
    """Estimates free capacity from the jobs that a loop took and from the engine's steps."""

    def __init__(self, batch_size: int, cache_tokens: int | None = None, context: int = 1) -> None:
        self.batch_size = batch_size
        self.on_change: Callable[[], None] = lambda: None
        self.round_trip = 0.0
        """Seconds that a poll takes when the queue has jobs."""
        self.queues_a_batch = False
        """Whether as many sequences as run may also wait, to take their slots without a gap."""
        self._guessed_fit = (cache_tokens or math.inf) / min(context, _GUESSED_TOKENS)
        self._step = StepStats()
        self._ceiling = math.inf
        self._arriving: dict[Reservation, asyncio.TimerHandle] = {}
        self._in_engine = self._wide = self._sequences = 0
        self._completion_rate = 0.0
        self._peak = 0.0, 0.0
        """The completion rate's last peak, and when it was noted."""
        self._read_seconds = 0.0
        """Seconds from a poll to the engine, averaged over the last jobs."""

    @property
    def jobs(self) -> int:
        """Those in the engine, or on their way to it."""
        return self._in_engine + len(self._arriving)

    @property
    def prefetch_count(self) -> float:
        """The jobs that will leave the engine before the poll after this one returns."""
        # Reading a poll's jobs also delays the next poll.
        cycle = self.round_trip + self._read_seconds
        return self._recent_peak() * (2 * cycle + _STEP_SECONDS)

    def free(self) -> int:
        """How many jobs to take now. May be negative."""
        # The last step may still count sequences that have been cancelled since.
        running = min(self._step.running, self._sequences)
        width = self._sequences / self._in_engine if self._in_engine else 1
        capacity = self._sequence_capacity(running) + running * self.queues_a_batch
        free = (capacity - self._sequences) / width
        if self._wide:
            # A new job's first sequence goes ahead of other jobs' later ones.
            later, unstarted = self._sequences - self._in_engine, max(self._in_engine - running, 0)
            free = max(free, min(MAX_WIDE_JOBS - self._wide, later) - unstarted)
        return round(free + self.prefetch_count) - len(self._arriving)

    def _sequence_capacity(self, running: int) -> int:
        """How many sequences the engine can run."""
        step = self._step
        if step.waiting and self._sequences > running:
            return running
        fit = self._guessed_fit
        if running and step.cache_used:
            fit = running * _CACHE_TO_FILL / step.cache_used
        ramp_step = max(MIN_RAMP_STEP, running)
        return int(max(1, running, min(self.batch_size, fit, self._ceiling, running + ramp_step)))

    def reserve(self) -> Reservation:
        """Keep a place for a job that was just taken, but not for one that is held up."""
        reservation, loop = Reservation(), asyncio.get_running_loop()
        self._arriving[reservation] = loop.call_later(
            _RESERVATION_SECONDS, self.release, reservation
        )
        return reservation

    def release(self, reservation: Reservation) -> None:
        if timer := self._arriving.pop(reservation, None):
            timer.cancel()
            self.on_change()

    def step_aside(self) -> None:
        """Give up the place that is kept for the current job, which has to wait outside."""
        self.release(current_reservation.get(Reservation()))

    @contextmanager
    def holding(self, sequences: int) -> Iterator[None]:
        """Count `sequences` as the current job's, running or waiting for their turn."""
        reservation = current_reservation.get(None) or Reservation()
        reservation.since = reservation.since or time.monotonic()
        if reservation in self._arriving:
            reading = min(reservation.since - reservation.taken, _MAX_READ_SECONDS)
            self._read_seconds += (reading - self._read_seconds) / MIN_RAMP_STEP
        self._resize(reservation, sequences)
        self.release(reservation)
        try:
            yield
        finally:
            self._resize(reservation, -sequences)
            if not reservation.sequences and not reservation.completed:
                reservation.completed = True
                self._count_completion(time.monotonic() - reservation.since)
            if not self.jobs:
                self._ceiling = math.inf
            self.on_change()

    def on_step(self, step: StepStats) -> None:
        self._step = step
        if step.preempted:  # Answers outgrew the cache, and would again in so large a batch.
            self._ceiling = step.running
        self.on_change()

    def _resize(self, reservation: Reservation, change: int) -> None:
        before, reservation.sequences = reservation.sequences, reservation.sequences + change
        self._sequences += change
        self._in_engine += (reservation.sequences > 0) - (before > 0)
        self._wide += (reservation.sequences > 1) - (before > 1)

    def _count_completion(self, duration: float) -> None:
        # Spread out, or long jobs that end together would look like many short ones.
        span = max(duration, 4 * self.round_trip, _STEP_SECONDS)
        self._ceiling += _CEILING_RISE
        self._change_rate(1 / span)
        asyncio.get_running_loop().call_later(span, self._change_rate, -1 / span)

    def _change_rate(self, change: float) -> None:
        self._completion_rate += change
        self._peak = self._recent_peak(), time.monotonic()

    def _recent_peak(self) -> float:
        """Return the peak completion rate, decayed, so that prefetching outlasts an idle spell."""
        rate, at = self._peak
        halvings = (time.monotonic() - at) / max(_PEAK_ROUND_TRIPS * self.round_trip, _STEP_SECONDS)
        return max(self._completion_rate, rate * math.pow(0.5, halvings))
