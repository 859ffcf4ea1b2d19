"""Records the cache that vLLM plans for each public shape. It runs on the stand-in driver."""

import json
import logging
import sys
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform
from vllm.v1.attention.backends.utils import resolve_kv_cache_layout
from vllm.v1.core import kv_cache_planning as planning
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs
from vllm.v1.worker.gpu_worker import Worker

from builder.check_gpu.probe import _build_layers
from podllm.engine.patches.startup import inspecting_models_quickly
from podllm.system.processes import in_fork
from tests.support.public_shapes import BATCH_TOKENS, CONTEXTS, RECORD, SHAPES, SPLIT

# Kernels for experts, which need NVIDIA's CuTe DSL to be imported.
_KERNELS = (
    "vllm.model_executor.layers.fused_moe.router.bf16x3_router_gemm_sm90",
    "vllm.model_executor.kernels.linear.cute_dsl.gemm_rs_ar",
)


def measure(name: str, gpus: int) -> dict[str, Any]:
    """The bytes of one block, and of one sequence of each context, on each of so many GPUs."""
    with tempfile.TemporaryDirectory() as folder, inspecting_models_quickly():
        Path(folder, "config.json").write_text(json.dumps(SHAPES[name]))
        config = EngineArgs(
            model=folder,
            hf_overrides=_with_blocks_as_objects,
            skip_tokenizer_init=True,
            enforce_eager=True,
            tensor_parallel_size=gpus,
            max_model_len=max(CONTEXTS),
            max_num_batched_tokens=BATCH_TOKENS,
        ).create_engine_config()
        with set_current_vllm_config(config):
            groups = _cache_groups(config)
    block, sequences = planning._pool_bytes_per_block(config, groups), []
    for context in CONTEXTS:
        config.model_config.max_model_len = context
        sequences.append(
            block * sum(one.max_allocated_blocks_per_request(config) for one in groups)
        )
    return {"model": name, "gpus": gpus, "block": block, "sequences": sequences}


def _cache_groups(config: Any) -> Any:
    """Take the steps of the engine's start, from the model's layers to the cache's groups."""
    worker = Worker(config, local_rank=0, rank=0, distributed_init_method="")
    _build_layers(config)
    current_platform.update_block_size_for_backend(config)
    layers = get_kv_cache_layer_configs(config)
    resolve_kv_cache_layout(config, [worker.get_supported_kv_cache_layouts()], [*layers.values()])
    return planning.get_global_kv_cache_groups(config, [layers])


def _with_blocks_as_objects(config: Any) -> Any:
    """Do what the code in a Nemotron NAS repository does."""
    if blocks := getattr(config, "block_configs", None):
        config.block_configs = json.loads(
            json.dumps(blocks), object_hook=lambda keys: SimpleNamespace(**keys)
        )
    return config


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    sys.modules.update(dict.fromkeys(_KERNELS, MagicMock()))
    cases = [(name, 1) for name in SHAPES] + [(name, 8) for name in SPLIT]
    rows = [in_fork(partial(measure, *case)) for case in cases]
    RECORD.write_text("".join(json.dumps(row) + "\n" for row in rows))
