"""Computes a step's masks, in the engine or in a process of the pool that shares its bitmask."""

import mmap
import pickle
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path
from typing import Any

from podllm.engine.structured.backends import Backends, NewMatcher
from podllm.engine.structured.budget import Budget, limit_time
from podllm.engine.structured.matchers import Matcher, OverLimit, Stuck, allows

Start = tuple[str, frozenset[int]]
"""A sequence's constraint and stop tokens."""
Order = tuple[int, int, Start | None, list[int], list[int], list[int | None]]
"""A sequence's number, job, start if it is new here, new tokens and drafts. Last come the rows for
its masks after 0, 1, 2... drafts, with None where it is still reasoning."""
Ends = dict[int, tuple[int, Stuck | None]]
"""For sequences that got only so many masks: the cause, or None if a draft does not fit."""

_LOADING_THREADS = 4


class MaskFiller:
    def __init__(
        self, shared: mmap.mmap, width: int, budget: Budget, load: Callable[[str], NewMatcher]
    ) -> None:
        self._shared, self._width = shared, width
        self._budget, self._load = budget, load
        self.matchers: dict[int, Matcher] = {}

    def fill(self, orders: list[Order], guard: Callable[[int, float], None] | None = None) -> Ends:
        """`guard` is told the job and the budget before each token. The engine has none."""
        budget, ends, spent = self._budget, Ends(), defaultdict[int, float](float)
        cpu = time.thread_time()
        for order in orders:
            sequence, job, _, tokens, _, rows = order
            if spent[job] > budget.step_seconds:
                ends[sequence] = 0, _too_many_sequences(budget)
                continue
            began, free = time.perf_counter(), budget.free_seconds * max(len(tokens), len(rows))
            if end := self._follow(order, guard):
                ends[sequence] = end
            if (took := time.perf_counter() - began) > free:  # The CPU's clock is slow to read.
                before, cpu = cpu, time.thread_time()
                excess = max(min(took, cpu - before) - free, 0)
                spent[job] += excess
                if not guard and excess > budget.quick_seconds:
                    ends[sequence] = 0, OverLimit()
        return ends

    def _follow(
        self, order: Order, guard: Callable[[int, float], None] | None
    ) -> tuple[int, Stuck | None] | None:
        sequence, job, start, tokens, drafts, rows = order
        if start:
            if guard:
                guard(job, 0)  # Its compile has kept to the budget before.
            self.matchers[sequence] = self._load(start[0])(start[1])
        matcher, width, filled, advanced = self.matchers[sequence], self._width, 0, 0
        try:
            for token in tokens:
                if guard:
                    guard(job, self._budget.mask_seconds)
                matcher.accept(token)
            for row in rows:
                if guard:
                    guard(job, self._budget.mask_seconds)
                mask = matcher.mask()
                if len(mask) != width:  # A tokenizer may have more or fewer tokens than the model.
                    mask = mask[:width].ljust(width, b"\0")
                if row is not None:
                    self._shared[row * width : (row + 1) * width] = mask
                if (filled := filled + 1) < len(rows):
                    if not allows(mask, drafts[advanced]):
                        return filled, None
                    matcher.accept(drafts[advanced])
                    advanced += 1
        except Stuck as cause:
            return filled, cause
        finally:
            if advanced:
                matcher.rollback(advanced)
        return None


def _too_many_sequences(budget: Budget) -> Stuck:
    return Stuck(
        "structured_outputs is too costly for so many sequences at once: one token for each took "
        f"over {budget.step_seconds:g} s of CPU time. Simplify it, or send fewer prompts or "
        "samples in one job."
    )


def serve_masks(backends: Backends, connection: Connection, budget: Budget) -> None:
    """Answer the engine's steps. Constraints are loaded beside them, in threads."""
    shared, suspect = (mmap.mmap(recv_handle(connection), 0) for _ in range(2))
    loader, sending = ThreadPoolExecutor(_LOADING_THREADS), threading.Lock()
    constraints: dict[str, Future[NewMatcher]] = {}

    def send(**facts: Any) -> None:
        with sending:
            connection.send(facts)

    def load(path: str) -> Future[NewMatcher]:
        if path not in constraints:
            constraints[path] = loader.submit(
                lambda: backends.load(pickle.loads(Path(path).read_bytes()))
            )
        return constraints[path]

    def guard(job: int, seconds: float) -> None:
        suspect[:] = job.to_bytes(len(suspect))
        limit_time(seconds)

    filler = MaskFiller(shared, backends.mask_bytes, budget, lambda path: load(path).result())
    while True:
        released, wanted = connection.recv()
        for key in released:
            filler.matchers.pop(key, None)
            constraints.pop(key, None)
        if isinstance(wanted, str):
            load(wanted).add_done_callback(lambda _, path=wanted: send(loaded=path))  # type: ignore[misc]
        else:
            ends = filler.fill(wanted, guard)
            guard(0, 0)
            send(ends=ends)
