"""The benchmark's parts. Each names its contenders and writes its own table."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from benchmarks.conditions import Conditions
from benchmarks.loads import Figures
from benchmarks.report import Results


@dataclass(frozen=True)
class Part:
    contenders: Mapping[str, Callable[[Conditions], Figures]]
    """Each starts its processes, measures and ends them."""
    report: Callable[[Results, Path], str]
    """Returns Markdown. Pictures go into the folder."""
    rounds: int
    close: Callable[[], None] = lambda: None
    """Ends the processes that the contenders have kept from round to round."""
    shortfalls: Callable[[Results], list[str]] = lambda _: []
    """Names each figure that misses what it must reach."""
