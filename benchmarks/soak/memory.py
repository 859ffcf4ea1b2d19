"""A worker's memory and open files, and how far they may grow."""

import re
import statistics
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.process import Process

# The model's process grows in steps of tens of MB, so a shared limit would hide a leak of ours.
MOST_GROWTH = {"MB in the worker": 3, "MB in its children": 40, "open files": 10}
LEAST_JOBS_FOR_GROWTH = 10_000  # The engine needs a quarter of these to warm up.


def footprint(worker: Process) -> dict[str, float]:
    """Mapped files are left out: a host that evicts them would hide a leak of the same size."""
    process = psutil.Process(worker.pid)
    used, children, files = process.memory_info(), 0, process.num_fds()
    for child in worker.descendants():
        with suppress(psutil.NoSuchProcess, ProcessLookupError, FileNotFoundError):
            # Forked children share pages, which count once here.
            rollup = Path(f"/proc/{child.pid}/smaps_rollup").read_text()
            children += 1024 * sum(map(int, re.findall(r"Pss_Anon: +(\d+)", rollup)))
            files += child.num_fds()
    figures = (used.rss - used.shared) / 1e6, children / 1e6, files
    return dict(zip(MOST_GROWTH, figures, strict=True))


def growth(samples: list[float]) -> tuple[float, float]:
    """Medians of the run's second quarter and of its last. The first is the warm-up."""
    quarter = max(1, len(samples) // 4)
    return statistics.median(samples[quarter : 2 * quarter]), statistics.median(samples[-quarter:])


def judge_growth(samples: list[dict[str, float]], jobs: int) -> list[str]:
    """Print each figure's growth, and return those that grew too much."""
    problems = []
    for unit, allowed in MOST_GROWTH.items():
        early, late = growth([sample[unit] for sample in samples])
        print(f"{early:.0f} {unit} after warm-up, {late:.0f} at the end")
        if late - early > allowed and jobs >= LEAST_JOBS_FOR_GROWTH:
            problems.append(f"{late - early:.0f} more {unit}.")
    if jobs < LEAST_JOBS_FOR_GROWTH:
        print(f"Growth is judged only in a run of {LEAST_JOBS_FOR_GROWTH:,} jobs or more.")
    return problems
