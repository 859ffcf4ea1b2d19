"""A speed-up: keeps a hybrid model's kernels from opening CUDA, which would rule out a fork."""

from contextlib import suppress
from functools import cache
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.triton_utils import triton

from podllm.system.fork_safety import cuda_is_open
from podllm.system.patching import replaced, wrap
from podllm.system.processes import in_fork


def keep_cuda_closed() -> None:
    wrap(registry, "_try_load_model_cls", _load_class, "fork the engine of a hybrid model")


def _load_class(load: Any, architecture: str, model: Any) -> Any:
    """vLLM imports a multimodal model's class to configure it, and with it a hybrid's kernels."""
    if not cuda_is_open():
        facts = registry._try_inspect_model_cls(architecture, model)
        if facts and facts.is_hybrid:
            with suppress(RuntimeError):  # The engine reports a broken GPU, as the host's fault.
                _import_linear_attention()
    return load(architecture, model)


@cache
def _import_linear_attention() -> None:
    """These kernels ask CUDA about the device at import. NVML and a child answer in its place."""
    driver = triton.runtime.driver
    shared = in_fork(lambda: torch.cuda.get_device_properties(0).shared_memory_per_block_optin)
    answers = SimpleNamespace(
        get_current_target=lambda: SimpleNamespace(backend="cuda"),
        utils=SimpleNamespace(get_device_properties=lambda _: {"max_shared_mem": shared}),
    )
    with (
        replaced(driver, "_active", answers),
        replaced(torch.cuda, "get_device_name", current_platform.get_device_name),
        replaced(torch.cuda, "get_device_capability", current_platform.get_device_capability),
    ):
        import_module("vllm.third_party.flash_linear_attention.ops")
