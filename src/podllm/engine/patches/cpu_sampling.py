"""Mends two faults in the sampling of vLLM 0.32's CPU."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from vllm import platforms

from podllm.system.patching import wrap


def _sample(original: Any, runner: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Pause seeds in prefill. vLLM would rewind their generators, which kills a CPU's engine."""
    seeded, in_prefill = runner.input_batch.generators, runner.discard_request_mask.np
    paused = {row: seeded.pop(row) for row in list(seeded) if in_prefill[row]}
    try:
        return original(runner, *args, **kwargs)
    finally:
        seeded.update(paused)


def _expand(_: Any, values: Any, ends: Any, total: int, **swap: int) -> Any:
    """Repeat a request's value for each draft. vLLM would leave floats, such as top_p, unset."""
    values = values.masked_fill(values == swap.get("replace_from", 0), swap.get("replace_to", 0))
    return values.repeat_interleave(ends.diff(prepend=ends.new_zeros(1)), output_size=total)


def mend_cpu_sampling() -> None:
    if platforms.current_platform.is_cpu() and find_spec(name := "vllm.v1.worker.cpu_model_runner"):
        wrap(import_module(name).CPUModelRunner, "sample_tokens", _sample, "seed a long prompt")
        drafts = import_module("vllm.v1.sample.rejection_sampler")
        wrap(drafts, "expand_batch_to_tokens", _expand, "sample after drafts")
