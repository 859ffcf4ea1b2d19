"""A speed-up: a CPU's KV cache takes memory as it fills. vLLM would first zero gigabytes."""

import mmap
from typing import Any

import torch
from vllm.v1.worker.cpu_worker import CPUWorker

from podllm.system.patching import wrap


class _UntouchedZeros(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, call: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        match args, kwargs:
            case [int(size)], {"dtype": torch.int8} if size and call is torch.zeros:
                pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
                return torch.frombuffer(pages, dtype=torch.int8)
        return call(*args, **kwargs or {})


def _initialize(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    with _UntouchedZeros():
        return original(*args, **kwargs)


wrap(CPUWorker, "initialize_from_config", _initialize, "fill the KV cache on demand")
