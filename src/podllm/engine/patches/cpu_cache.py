"""Lets a CPU's KV cache take its memory as it fills. vLLM would first write gigabytes of zeros."""

import mmap
import sys
from importlib import import_module
from typing import Any
from unittest.mock import patch

import torch

_ALLOCATE = "allocate_kv_cache"
_torch_zeros = torch.zeros


def fill_cache_on_demand() -> None:
    """Call it in the process that will hold the model. If vLLM changes, a start is only slower."""
    import_module("vllm.v1.worker.cpu_worker")
    # Which of these modules have it differs between releases.
    for name, module in list(sys.modules.items()):
        if name.startswith("vllm.v1.worker") and (allocate := vars(module).get(_ALLOCATE)):
            setattr(module, _ALLOCATE, patch.object(torch, "zeros", _untouched_zeros)(allocate))


def _untouched_zeros(*size: Any, **options: Any) -> torch.Tensor:
    match size, options:
        case [int(count)], {"dtype": torch.int8} if count:
            return torch.frombuffer(mmap.mmap(-1, count, flags=mmap.MAP_PRIVATE), dtype=torch.int8)
    return _torch_zeros(*size, **options)
