"""What one constraint may cost, and how its process is held to that."""

import resource
import signal
from dataclasses import dataclass, replace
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

    def for_first_try(self) -> "Budget":
        """What a constraint may spend without waiting behind costly ones."""
        return replace(
            self, compile_seconds=self.compile_seconds / 10, megabytes=self.megabytes // 8
        )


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


def memory_in_use() -> int:
    return int(psutil.Process().memory_info().data)


def limit_memory(inherited: int, megabytes: int) -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_DATA)
    soft = inherited + megabytes * _MB
    resource.setrlimit(
        resource.RLIMIT_DATA, (soft if hard == resource.RLIM_INFINITY else min(soft, hard), hard)
    )
