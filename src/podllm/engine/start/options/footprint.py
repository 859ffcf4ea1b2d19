"""Lowers the options that the operator left unset, so that the engine fits its GPU."""

import logging
import re
from typing import Any

from rich import filesize
from vllm import AsyncEngineArgs

from podllm.config.known import MEMORY_SHARE
from podllm.engine.options import EngineOptions
from podllm.engine.start.device import read_device
from podllm.engine.start.failures import OUT_OF_MEMORY, TOO_FEW_STATE_BLOCKS, start_failure
from podllm.engine.start.options.defaults import usage_context
from podllm.engine.start.options.startup_profile import may_run_eagerly
from podllm.errors import HostError
from podllm.models.shape import Shape

logger = logging.getLogger(__name__)

_CUDA_BYTES = 1 << 30
_SMALL_BATCH, _LEAST_ESTIMATE = 64, 16
_SMALL_STEP_TOKENS = 2048  # vLLM's default on its smallest GPUs.
# vLLM refuses each of these options below the other.
_LOWER_BOUNDS = {
    "max_num_seqs": "max_num_active_seqs",
    "max_num_batched_tokens": "max_num_scheduled_tokens",
}
# With any of these, the size of the weights' files does not tell the size of the cache.
_UNCOUNTED = (
    *("quantization", "cpu_offload_gb", "offload_group_size", "enable_expert_parallel"),
    *("kv_cache_memory_bytes", "num_gpu_blocks_override"),
)


def fit_batch_to_state(engine: EngineOptions, config: Any, weights_bytes: int) -> None:
    """Lower a hybrid's batch to what its cache can hold. `config` is the `ModelConfig`.

    vLLM refuses a batch that is too large only once it has loaded and compiled the model.
    """
    args = engine.args
    is_counted = not any(getattr(args, name) for name in _UNCOUNTED)
    if not (config.is_hybrid and is_counted and _is_unset(engine, "max_num_seqs")):
        return
    dtypes = args.kv_cache_dtype, args.mamba_ssm_cache_dtype
    try:
        shape = Shape.read(config.hf_text_config.to_dict(), config.dtype.itemsize, *dtypes)
    except ValueError:
        return
    if not (shape.state_bytes and (memory := read_device().memory)):
        return
    gpus = args.tensor_parallel_size * args.pipeline_parallel_size
    cache = gpus * (memory * (args.gpu_memory_utilization or MEMORY_SHARE) - _CUDA_BYTES)
    shortest_sequence = shape.recurrent_layers * shape.state_bytes + shape.block()[1]
    batch = max(int((cache - weights_bytes) / shortest_sequence), _LEAST_ESTIMATE)
    usual = AsyncEngineArgs.get_batch_defaults(gpus)[1][usage_context(engine.settings)]
    if batch < min(usual, args.max_num_batched_tokens or usual):
        engine.override("max_num_seqs", batch)
        logger.info("MAX_NUM_SEQS is %d, since the GPU holds the state of about that many.", batch)


class Footprint:
    """Lowers an engine's options after a failed launch, once for each kind of cause."""

    def __init__(self, engine: EngineOptions) -> None:
        self._engine = engine
        self._untried = {TOO_FEW_STATE_BLOCKS, OUT_OF_MEMORY}

    def lower(self, cause: str, config: Any) -> None:
        """`config` is the `VllmConfig` that failed. Raises `StartupError` if nothing would help."""
        engine, changes = self._engine, {}
        if blocks := self._first_time(TOO_FEW_STATE_BLOCKS, cause):
            # vLLM asks for one block a sequence, but each needs another for its attention layers.
            changes = {"max_num_seqs": max(int(blocks[1]) // 2, 1)}
        elif self._first_time(OUT_OF_MEMORY, cause):
            changes = _smaller(engine, config)
        changes = {name: value for name, value in changes.items() if _is_unset(engine, name)}
        if not changes or isinstance(start_failure(cause), HostError):
            raise start_failure(_with_others_memory(cause, engine, config))
        for name, value in changes.items():
            engine.override(name, value)
        lowered = " ".join(
            f"{name.upper()}={str(value).lower()}" for name, value in changes.items()
        )
        logger.warning("The engine did not fit, and starts again with %s. %.300s", lowered, cause)

    def _first_time(self, words: str, cause: str) -> re.Match[str] | None:
        if words in self._untried and (match := re.search(words, cause, re.IGNORECASE)):
            self._untried.remove(words)
            return match
        return None


def _is_unset(engine: EngineOptions, name: str) -> bool:
    return name not in engine.given and _LOWER_BOUNDS.get(name) not in engine.given


def _smaller(engine: EngineOptions, config: Any) -> dict[str, Any]:
    """The share of memory stays, since a lower one could leave no room for the KV cache."""
    scheduler, changes = config.scheduler_config, dict[str, Any]()
    batch = scheduler.max_num_seqs
    if batch > 1 and _is_unset(engine, "max_num_seqs"):
        batch = changes["max_num_seqs"] = min(batch // 2, _SMALL_BATCH)
    tokens = max(_SMALL_STEP_TOKENS, 2 * batch * (1 + config.num_speculative_tokens))
    # Unless prompts and media can be split, a step must hold the largest of them.
    splits = scheduler.enable_chunked_prefill and not scheduler.disable_chunked_mm_input
    if splits and tokens < scheduler.max_num_batched_tokens:
        changes["max_num_batched_tokens"] = tokens
    if may_run_eagerly(engine) and not config.model_config.enforce_eager:
        changes["enforce_eager"] = True
    return changes


def _with_others_memory(cause: str, engine: EngineOptions, config: Any) -> str:
    """Add the host's part in running out of memory. vLLM 0.36 no longer checks for it."""
    if re.search(OUT_OF_MEMORY, cause, re.IGNORECASE):
        share = min(engine.args.gpu_memory_utilization or 1, MEMORY_SHARE)
        for index in range(config.parallel_config.local_world_size):
            device = read_device(index)
            if device.free_memory < device.memory * share:
                free, total = map(filesize.decimal, (device.free_memory, device.memory))
                return f"Free memory on device {index} is only {free} of {total}. {cause}"
    return cause
