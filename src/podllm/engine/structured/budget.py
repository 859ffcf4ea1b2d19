"""What one constraint may cost, and how a process is held to that."""

import resource
import signal
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from podllm.jobs.limits import levels

_MB = 1024 * 1024
_MOST_COUNTED_PROPERTIES = 20_000


@dataclass(frozen=True)
class Budget:
    """Times are CPU seconds, so a busy machine fails no job."""

    compile_seconds: float = 20
    megabytes: int = 2048
    mask_seconds: float = 0.25
    """For one token of one sequence."""
    step_seconds: float = 0.25
    """For all of a job's sequences in one step of the engine."""
    free_seconds: float = 0.003
    """What an ordinary mask takes with a large vocabulary. A step counts only the excess."""
    validate_seconds: float = 2
    """For checking one finished answer against its schema."""
    quick_seconds: float = 0.1
    """For a first try, which others wait behind. The engine repeats only a compile this quick."""

    def costly_token(self) -> str:
        return f"too costly, one token took over {self.mask_seconds:g} s of CPU time"

    def crash(self) -> str:
        return f"too costly, it needs over {self.megabytes:,} MB or crashed"


def objects_in(value: Any) -> list[dict[str, Any]]:
    return [node for level in levels(value) for node in level if isinstance(node, dict)]


def check_counted_properties(schema: Any) -> None:
    """A grammar has a rule for each property and count, so this cost is known without paying it."""
    rules = 0
    for node in objects_in(schema):
        if isinstance(properties := node.get("properties"), dict):
            bounds = [node.get("minProperties"), node.get("maxProperties")]
            count = max((bound for bound in bounds if isinstance(bound, int | float)), default=0)
            rules += len(properties) * int(min(count, len(properties)))
    if rules > _MOST_COUNTED_PROPERTIES:
        raise ValueError(
            "The schema is too costly to compile: an object's properties times its "
            f"minProperties or maxProperties may be at most {_MOST_COUNTED_PROPERTIES:,}."
        )


def limit_time(seconds: float) -> None:
    """Have the kernel end this process with SIGPROF, even in native code."""
    signal.setitimer(signal.ITIMER_PROF, seconds)


def confine(megabytes: int) -> None:
    """Let this process grow by so much, and end with no trace when it passes a limit."""
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError):  # Short of memory, the kernel is to end this and not the engine.
        Path("/proc/self/oom_score_adj").write_text("1000")
    _, hard = resource.getrlimit(resource.RLIMIT_DATA)
    soft = psutil.Process().memory_info().data + megabytes * _MB
    resource.setrlimit(
        resource.RLIMIT_DATA, (soft if hard == resource.RLIM_INFINITY else min(soft, hard), hard)
    )
