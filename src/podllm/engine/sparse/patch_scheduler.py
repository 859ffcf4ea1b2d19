"""Has vLLM cut long prompts between the query blocks of sparse attention.

A block's keys are chosen from all of its queries. Cut anywhere else, a prompt's answer would
depend on how many tokens the other jobs in its batch happened to take.
"""

from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler

from podllm.engine.sparse.sparsity import Sparsity, chunks_hold_a_block
from podllm.system.patching import require

require("cut prompts between query blocks", lambda: Scheduler._mamba_block_aligned_split)


def create_scheduler(*, vllm_config: Any, **options: Any) -> Any:
    """Stands for a class in `scheduler_cls`, as vLLM has not yet chosen one when that is set."""
    config, sparsity = vllm_config.scheduler_config, Sparsity.of(vllm_config)
    assert sparsity
    kind = AsyncScheduler if config.async_scheduling else Scheduler
    scheduler = kind(vllm_config=vllm_config, **options)

    def shorten(request: Any, tokens: int, *newly_cached: int, **_: Any) -> int:
        if request.has_encoder_inputs:  # An image may force a cut inside a block.
            return tokens
        start = request.num_computed_tokens + sum(newly_cached)
        return sparsity.chunk_end(start, start + tokens, request.num_tokens) - start  # type: ignore[no-any-return]

    if config.enable_chunked_prefill and chunks_hold_a_block(config):
        # vLLM's one hook for shortening a chunk. It is free, since Mamba models run dense.
        scheduler.need_mamba_block_aligned_split = True
        scheduler._mamba_block_aligned_split = shorten
    return scheduler
