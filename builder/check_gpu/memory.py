"""Has vLLM size the KV cache for a model's layers, and check the batch against it.

Only the measuring is made up. The weights are counted, and a step takes `STAND_IN_STEP_BYTES` for
each of its tokens.
"""

import os
from typing import Any
from unittest.mock import MagicMock

from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.engine.core import EngineCore
from vllm.v1.worker.gpu import attn_utils

_CONTEXT_BYTES = 1 << 30
_STEP_BYTES = 200_000


class _Planned(Exception):
    """Its argument is the `KVCacheConfig`."""


def cache_blocks(worker: Any, model: Any) -> int:
    """Raises what vLLM would on one GPU, where the model or its batch does not fit."""
    config = worker.vllm_config
    current_platform.update_block_size_for_backend(config)

    def stop(configs: list[Any]) -> None:
        raise _Planned(configs[0])

    core = MagicMock()
    executor = core.model_executor
    executor.get_kv_cache_specs = lambda: [attn_utils.get_kv_cache_spec(config)]
    executor.get_kv_cache_layer_configs = lambda: [attn_utils.get_kv_cache_layer_configs(config)]
    executor.get_supported_kv_cache_layouts = lambda: [worker.get_supported_kv_cache_layouts()]
    executor.extensible_kv_cache_unsupported_reason.return_value = None
    executor.determine_available_memory = lambda: [_available_memory(config, model)]
    executor.initialize_from_config = stop
    try:
        EngineCore._initialize_kv_caches(core, config)
    except _Planned as planned:
        (cache,) = planned.args
    config.compilation_config.resolve_cudagraph_mode_and_sizes(
        AttentionCGSupport.UNIFORM_BATCH,
        None,
        kv_cache_config=cache,
        max_num_reqs=config.scheduler_config.max_num_seqs,
    )
    return int(cache.num_blocks)


def _available_memory(config: Any, model: Any) -> int:
    cache, total = config.cache_config, int(os.environ["STAND_IN_GPUS"].split()[2]) << 20
    share = getattr(cache, "resolved_gpu_memory_utilization", cache.gpu_memory_utilization)
    weights = sum(parameter.nbytes for parameter in model.parameters())
    per_token = int(os.environ.get("STAND_IN_STEP_BYTES", _STEP_BYTES))
    step = per_token * config.scheduler_config.max_num_batched_tokens
    others = int(os.environ.get("STAND_IN_TAKEN_MIB", 0)) << 20
    return int(total * share - others - _CONTEXT_BYTES - weights - step)
