"""Fills vLLM's cache of what it learns by importing a model's class, which saves a second."""

import sys
from contextlib import suppress
from importlib import import_module

from vllm.model_executor.models.registry import ModelRegistry

from podllm.engine.patches.startup import inspecting_models_quickly
from podllm.errors import HostError
from podllm.vllm_releases import speed_ups_apply


def store(architectures: list[str]) -> None:
    """Inspect these classes, or all. One that cannot be imported without a GPU is left out."""
    # What every model imports is then imported once, and not in each fork.
    import_module("vllm.model_executor.models.qwen3")
    models = ModelRegistry.models
    with inspecting_models_quickly():
        for model in (models[name] for name in architectures or models):
            # The classes that lie elsewhere differ with the device.
            if getattr(model, "module_name", "").startswith("vllm.model_executor.models."):
                with suppress(RuntimeError, HostError):
                    model.inspect_model_cls()


if __name__ == "__main__":
    if speed_ups_apply():  # Otherwise each class would take a new interpreter.
        store(sys.argv[1:])
