"""What decides an engine's speed, as vLLM has resolved it.

As a program, this is a local Generator's child that leaves its facts beside its socket.
"""

import json
import sys
from operator import attrgetter
from pathlib import Path
from typing import Any
from unittest.mock import patch

Facts = dict[str, str]

_NAMES = {
    "model_config": ("dtype", "max_model_len", "enforce_eager", "quantization"),
    "cache_config": ("block_size", "cache_dtype", "enable_prefix_caching"),
    "parallel_config": ("world_size", "data_parallel_size"),
    "scheduler_config": (
        *("max_num_seqs", "max_num_batched_tokens"),
        *("enable_chunked_prefill", "async_scheduling"),
    ),
}


def facts_of(config: Any) -> Facts:
    return {
        name: str(attrgetter(f"{part}.{name}")(config))
        for part, names in _NAMES.items()
        for name in names
    }


def facts_file(socket_path: str) -> Path:
    return Path(socket_path).with_name("facts.json")


def require_same_engine(one: Facts, other: Facts) -> None:
    """A contender with a larger batch must not look fast."""
    if unlike := [
        f"{name} ({one[name]}, {other[name]})" for name in one if one[name] != other[name]
    ]:
        raise RuntimeError(f"The contenders' engines differ in {', '.join(unlike)}.")


def main() -> None:
    from podllm.jobs.handler import JobService
    from podllm.start import local_child

    def serve(engine: Any, *others: Any) -> JobService:
        facts_file(sys.argv[1]).write_text(json.dumps(facts_of(engine._llm.vllm_config)))
        return JobService(engine, *others)

    with patch("podllm.start.boot.JobService", serve):
        local_child.main()


if __name__ == "__main__":
    main()
