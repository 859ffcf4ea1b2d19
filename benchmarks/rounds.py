"""Contenders take turns, so that a slow minute on the machine does not fall on one alone."""

import statistics
import sys
import time
from collections.abc import Callable, Mapping

from benchmarks.conditions import Conditions
from benchmarks.loads import Figures
from benchmarks.report import Results, number


def take_turns(
    contenders: Mapping[str, Callable[[Conditions], Figures]], conditions: Conditions, rounds: int
) -> Results:
    """Each round begins with the next contender. Every run's own figures go to stderr."""
    runs: dict[str, list[Figures]] = {name: [] for name in contenders}
    order = list(contenders)
    for round_number in range(1, rounds + 1):
        for name in order:
            print(f"{name}, round {round_number} of {rounds} ...", file=sys.stderr)
            began = time.monotonic()
            runs[name].append(contenders[name](conditions))
            for measure, value in runs[name][-1].items():
                print(f"  {measure}: {number(value)}", file=sys.stderr)
            print(f"  took {time.monotonic() - began:.0f} s", file=sys.stderr)
        order = [*order[1:], order[0]]
    return {name: medians(figures) for name, figures in runs.items()}


def medians(runs: list[Figures]) -> Figures:
    return {measure: statistics.median(run[measure] for run in runs) for measure in runs[0]}
