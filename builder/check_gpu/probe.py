"""Takes the place of vLLM's GPU worker (`WORKER_CLS`), and stops where that touches the device.

The first rank makes the real worker, then builds the model's layers with no memory behind them.
That is where vLLM picks attention back ends and rejects a split. On one GPU, vLLM then sizes the
KV cache. It prints what was decided.
"""

import ctypes
import json
import os
import signal
import sys
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

import torch
from vllm.v1.worker.worker_base import WorkerBase

from builder.check_gpu import REPORT
from builder.check_gpu.memory import cache_blocks


class Probe(WorkerBase):  # type: ignore[misc]
    def __init__(self, vllm_config: Any, rank: int, **others: Any) -> None:
        if rank == 0:
            from vllm.v1.worker.gpu_worker import Worker

            worker = Worker(vllm_config=vllm_config, rank=rank, **others)
            print(REPORT, json.dumps(_decisions(worker)), flush=True)
        signal.pause()


def _decisions(worker: Any) -> dict[str, Any]:
    config = worker.vllm_config
    driver, version = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    torch.cuda.init()  # Fails in a process that was forked after CUDA was opened.
    draft = config.speculative_config
    graphs = _captured_sizes(config)
    model = _build_layers(config)
    layers = config.compilation_config.static_forward_context.values()
    backends = {layer.get_attn_backend() for layer in layers if hasattr(layer, "get_attn_backend")}
    blocks = cache_blocks(worker, model) if config.parallel_config.world_size == 1 else None
    return {
        "start": "spawn" if "--multiprocessing-fork" in sys.orig_argv else "fork",
        "driver": version.value,
        "gpus": config.parallel_config.world_size,
        "dtype": str(config.model_config.dtype).removeprefix("torch."),
        "attention": sorted({backend.get_name() for backend in backends}),
        "sparse": any(backend.__module__.startswith("podllm.") for backend in backends),
        "structured": _structured_backends(config),
        "draft": draft and [draft.method, draft.num_speculative_tokens],
        "fused_allreduce": bool(config.compilation_config.pass_config.fuse_allreduce_rms),
        "load_strategy": config.load_config.safetensors_load_strategy,
        "load_format": config.load_config.load_format,
        "graphs": [len(graphs), max(graphs, default=0)],
        "graph_mode": config.compilation_config.cudagraph_mode.name,
        "compiles": bool(config.compilation_config.mode),
        "batch": config.scheduler_config.max_num_seqs,
        "step_tokens": config.scheduler_config.max_num_batched_tokens,
        "blocks": blocks,
        "variables": dict(os.environ),
    }


def _captured_sizes(config: Any) -> set[int]:
    """The lists that the model runner reads. After vLLM 0.32, prefill and decode have one each."""
    compilation, batch = config.compilation_config, config.scheduler_config.max_num_seqs
    prefills = compilation.cudagraph_mode.name != "FULL_DECODE_ONLY"
    if not hasattr(compilation, "prefill_cudagraph_capture_token_sizes"):
        return {size for size in compilation.cudagraph_capture_sizes if prefills or size <= batch}
    return {
        *((prefills and compilation.prefill_cudagraph_capture_token_sizes) or ()),
        *(compilation.decode_cudagraph_capture_request_sizes or ()),
    }


def _structured_backends(config: Any) -> list[str]:
    """Those that a regular expression would be offered to, in order. The first must compile it."""
    from vllm.sampling_params import StructuredOutputsParams
    from vllm.tokenizers import cached_tokenizer_from_config

    from podllm.engine.structured.backends import Backends

    backends = Backends(config, cached_tokenizer_from_config(config.model_config))
    candidates = backends.candidates(StructuredOutputsParams(regex="a+"))
    candidates[0].compile()
    return [candidate.backend for candidate in candidates]


def _build_layers(config: Any) -> Any:
    from torch.testing._internal.distributed.fake_pg import FakeStore
    from vllm.distributed import parallel_state
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    size = config.parallel_config.world_size
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
    parallel_state._WORLD = parallel_state._TP = parallel_state._EP = _group(size)
    parallel_state._PP = parallel_state._DP = parallel_state._DCP = parallel_state._PCP = _group(1)
    torch.cuda.Stream = torch.cuda.Event = MagicMock
    with set_default_torch_dtype(config.model_config.dtype), torch.device("meta"), _OnlyMeta():
        return initialize_model(config)


def _group(size: int) -> SimpleNamespace:
    """The first rank's view of a process group, without NCCL."""
    return SimpleNamespace(
        world_size=size,
        rank=0,
        rank_in_group=0,
        is_first_rank=True,
        is_last_rank=True,
        device_group=torch.distributed.group.WORLD,
        cpu_group=None,
        device_communicator=None,
    )


class _OnlyMeta(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Some layers name the GPU as they allocate."""

    def __torch_function__(self, call: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = dict(kwargs or {})
        if options.get("device") not in (None, "cpu"):
            options["device"] = "meta"
        return call(*args, **options)
