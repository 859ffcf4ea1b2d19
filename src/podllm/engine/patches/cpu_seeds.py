"""Keeps a seeded request from drawing while its prompt is still being read, on vLLM 0.32's CPU.

vLLM would draw and then rewind the generator, which a CPU's cannot do, and the engine would die.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from vllm import platforms

from podllm.system.patching import wrap


def _sample(original: Any, runner: Any, /, *args: Any, **kwargs: Any) -> Any:
    seeded, in_prefill = runner.input_batch.generators, runner.discard_request_mask.np
    paused = {row: seeded.pop(row) for row in list(seeded) if in_prefill[row]}
    try:
        return original(runner, *args, **kwargs)
    finally:
        seeded.update(paused)


def pause_seeds_in_prefill() -> None:
    if platforms.current_platform.is_cpu() and find_spec(name := "vllm.v1.worker.cpu_model_runner"):
        wrap(import_module(name).CPUModelRunner, "sample_tokens", _sample, "seed a long prompt")
