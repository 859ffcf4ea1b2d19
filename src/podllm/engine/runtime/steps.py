"""Hears of each engine step: nothing else shows progress in a prefill, or the scheduler's load."""

from collections.abc import Callable
from typing import Any

from vllm.v1.metrics.loggers import StatLoggerBase
from vllm.v1.metrics.stats import IterationStats, SchedulerStats

from podllm.jobs.room import StepStats
from podllm.system.patching import require

# vLLM 0.32 counts these in the iteration's statistics, and later releases in the scheduler's.
_PREEMPTED = "num_preempted_reqs"
_SCHEDULER_COUNTS = hasattr(SchedulerStats, _PREEMPTED)

require("notice a frozen engine", lambda: StatLoggerBase.record)
require(
    "take jobs while the engine has room",
    lambda: (
        SchedulerStats.num_running_reqs,
        SchedulerStats.num_waiting_reqs,
        SchedulerStats.kv_cache_usage,
        _SCHEDULER_COUNTS or getattr(IterationStats(), _PREEMPTED),
    ),
)


def step_listener(on_step: Callable[[StepStats], None]) -> type[Any]:
    """A class for vLLM's `stat_loggers`. With data parallelism, a `StepStats` sums all replicas."""
    replicas: dict[int, SchedulerStats] = {}

    class StepListener(StatLoggerBase):  # type: ignore[misc]
        def __init__(self, vllm_config: Any, engine_index: int = 0) -> None:
            self._index = engine_index
            replicas[engine_index] = SchedulerStats()

        def record(self, scheduler_stats: Any, iteration_stats: Any, *_: Any, **__: Any) -> None:
            replicas[self._index] = scheduler_stats or replicas[self._index]
            latest = replicas.values()
            counts = scheduler_stats if _SCHEDULER_COUNTS else iteration_stats
            step = StepStats(
                running=sum(stats.num_running_reqs for stats in latest),
                waiting=sum(stats.num_waiting_reqs for stats in latest),
                preempted=getattr(counts, _PREEMPTED, 0),
                cache_used=sum(stats.kv_cache_usage for stats in latest) / len(latest),
            )
            on_step(step)

        def log_engine_initialized(self) -> None:
            pass

    return StepListener
