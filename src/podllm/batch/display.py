"""Shows how far a batch is: a bar on a terminal, plain lines elsewhere."""

import os
import sys
import time
from collections import Counter
from collections.abc import Sequence
from datetime import timedelta
from typing import Self, TextIO

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from podllm.batch.failures import Tally
from podllm.batch.results import Result

_SECONDS_BETWEEN_LINES = 10


def say(message: str) -> None:
    show(message + "\n", sys.stderr)


def show(text: str, stream: TextIO | None) -> bool:
    """Write, and return whether that worked. A full or closed log does not stop a batch."""
    if stream is None:
        return False
    try:
        stream.write(text)
        stream.flush()
    except OSError:
        # Or Python would try again as it exits, and change the exit code.
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
        return False
    return True


class Display:
    """Counts this run's work. Its clock starts with `start`, once an engine is ready."""

    def __init__(self, total: int, done: int, tally: Tally, *, embeds: bool) -> None:
        self._usage: Counter[str] = Counter()
        self._tally, self._embeds = tally, embeds
        self._seconds = 0.0
        self._total = total
        self._done = self._done_before = done
        self._started = time.monotonic()
        self._next_line = 0.0
        self._on_terminal = bool(sys.stderr and sys.stderr.isatty())
        self._bar = Progress(
            BarColumn(bar_width=20),
            TextColumn("{task.description}"),
            console=Console(stderr=True),
            transient=True,
        )
        self._task = self._bar.add_task(f"{done:,}/{total:,} rows", total=total, completed=done)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._on_terminal:
            self._bar.stop()

    def start(self, seconds_ago: float) -> None:
        self._started = time.monotonic() - seconds_ago
        if self._on_terminal:
            self._bar.start()

    def advance(self, results: Sequence[Result]) -> None:
        if not results:
            return
        self._done += len(results)
        for result in results:
            self._tally.add(result)
            self._usage.update(result.usage)
        self._seconds = time.monotonic() - self._started
        if self._on_terminal:
            self._bar.update(self._task, completed=self._done, description=self._status())
        elif self._seconds >= self._next_line:
            self._next_line = self._seconds + _SECONDS_BETWEEN_LINES
            say(self._status())

    def describe_cost(self) -> str:
        """Say how many tokens this run took, those of failed rows included."""
        cost = f"{self._tokens():,} tokens in {self._seconds:.2f} s ({self._speed()})"
        if self._embeds:
            return f"Embedded {cost}."
        return f"Generated {cost}, from {self._usage['input']:,} prompt tokens."

    def _tokens(self) -> int:
        return self._usage["input" if self._embeds else "output"]

    def _speed(self) -> str:
        return f"{self._tokens() / self._seconds if self._seconds else 0:,.0f} tokens/s"

    def _status(self) -> str:
        seconds_a_row = self._seconds / (self._done - self._done_before)
        left = timedelta(seconds=round(seconds_a_row * (self._total - self._done)))
        rows = f"{self._done:,}/{self._total:,} rows"
        return ", ".join(
            [
                rows,
                *self._tally.describe("failed", "cut off", "empty"),
                self._speed(),
                f"{left} left",
            ]
        )
