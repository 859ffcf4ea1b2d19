"""What vLLM learns of a model's class by importing it. An image holds that for every class.

Run as a program, this writes it.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

from vllm.model_executor.models import registry

from podllm.errors import HostError
from podllm.system.fork_safety import may_fork
from podllm.system.patching import require
from podllm.system.processes import in_fork

require(
    "inspect a model quickly",
    lambda: (
        registry._run_in_subprocess,
        registry._LazyRegisteredModel._get_cache_dir,
        registry._LazyRegisteredModel._load_modelinfo_from_cache,
    ),
)
_Model = registry._LazyRegisteredModel
_vllm_load = _Model._load_modelinfo_from_cache

STORED = Path(sys.prefix, "share", "podllm", "model-info")


@contextmanager
def inspecting_models_quickly() -> Iterator[None]:
    """vLLM inspects a model's class in a new interpreter, which imports all of vLLM again."""
    # The class may use CUDA as it is imported, so what rules out a forked engine holds here too.
    with (
        patch.object(registry, "_run_in_subprocess", in_fork) if may_fork() else nullcontext(),
        patch.object(_Model, "_load_modelinfo_from_cache", _load),
    ):
        yield


def _load(model: Any, source_hash: str) -> Any:
    if cached := _vllm_load(model, source_hash):
        return cached
    with patch.object(_Model, "_get_cache_dir", lambda _: STORED):
        return _vllm_load(model, source_hash)


def store(architectures: list[str]) -> None:
    """A class that cannot be imported without a GPU is left to the start."""
    # What every model imports is then imported once, and not in each fork.
    import_module("vllm.model_executor.models.llama")
    models = registry.ModelRegistry.models
    with inspecting_models_quickly(), patch.object(_Model, "_get_cache_dir", lambda _: STORED):
        for model in (models[name] for name in architectures or models):
            # The classes that lie elsewhere differ with the device.
            if getattr(model, "module_name", "").startswith("vllm.model_executor.models."):
                with suppress(RuntimeError, HostError):
                    model.inspect_model_cls()
    print(f"Stored what vLLM needs to know of {len(list(STORED.glob('*.json')))} model classes.")


if __name__ == "__main__":
    store(sys.argv[1:])
