"""A speed-up: puts off the parts of vLLM's import that most models never use."""

import os
import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module, metadata
from typing import Any

from podllm.system.import_hooks import Hook, ImportHooks, absent_until_imported, deferring
from podllm.system.patching import replaced, wrap
from podllm.system.processes import Forked
from podllm.vllm_releases import speed_ups_apply

_INDUCTOR_PATCH = "_patch_inductor_fallback_allow_list"


@contextmanager
def quick_imports() -> Iterator[None]:
    """Import vLLM in the block. The hooks stay, for the engine's imports."""
    if "transformers" in sys.modules or "vllm" in sys.modules or not speed_ups_apply():
        yield
        return
    scan = Forked(_scan_for_transformers)
    hooks: dict[str, Hook] = {
        "transformers.loss.*": deferring("scipy"),
        "vllm.multimodal.audio": deferring("scipy"),
        "vllm.multimodal.s3_transport": deferring("boto3"),
        "vllm.tracing.otel": deferring("opentelemetry.exporter"),
        "vllm.transformers_utils.s3_utils": deferring("boto3"),
        "vllm.v1.executor.ray_utils": deferring("ray"),
        "vllm.ray.lazy_utils": _asking_only_a_loaded_ray,
        "vllm.env_override": _patching_inductor_later,
        "torch": _decorating_without_inductor,
        "torch._inductor.lowering": _patched_for_vllm,
        "transformers.utils.import_utils": partial(_scanned_by, scan),
    }
    sys.meta_path.insert(0, ImportHooks(hooks))
    with scan:
        yield


def import_compiler() -> None:
    """Import Inductor, which the workers inherit and vLLM's compiler passes take as given."""
    import_module("torch._inductor.compile_fx")


def _scan_for_transformers() -> tuple[Any, str, bytes]:
    """Its import reads every package's file list and, twice, every model's source."""
    os.nice(5)  # On two cores, the import itself goes first.
    packages = metadata.packages_distributions()
    metadata.packages_distributions = lambda: packages
    utils = import_module("transformers.utils.import_utils")
    models = os.path.join(sys.modules["transformers"].__path__[0], "models")
    return packages, models, pickle.dumps(utils.create_import_structure_from_path(models))


@contextmanager
def _scanned_by(scan: Forked[Any], utils: Any) -> Iterator[None]:
    packages, models, structure = scan.result()
    with replaced(metadata, "packages_distributions", packages.copy):
        yield

    def scan_once(original: Any, path: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_models = str(path).removesuffix("/__init__.py") == models
        return pickle.loads(structure) if is_models else original(path, *args, **kwargs)

    wrap(utils, "create_import_structure_from_path", scan_once, "import Transformers quickly")


@contextmanager
def _decorating_without_inductor(torch: Any) -> Iterator[None]:
    """`@torch.compile` imports the whole compiler, only to copy its settings."""

    def get_compiler_config(backend: Any) -> Any:
        config = import_module("torch._inductor.config")
        with config.patch(backend.config):
            return config.get_config_copy()

    yield
    torch._TorchCompileInductorWrapper.get_compiler_config = get_compiler_config


@contextmanager
def _patching_inductor_later(overrides: Any) -> Iterator[None]:
    """vLLM 0.32 imports the compiler only to patch it, and skips the parts that are absent."""
    if _INDUCTOR_PATCH in overrides.__loader__.get_source(overrides.__name__):
        absent_until_imported(overrides, "torch._inductor.lowering", "torch._inductor.graph")
    yield


@contextmanager
def _patched_for_vllm(_: Any) -> Iterator[None]:
    yield
    if patch := getattr(sys.modules.get("vllm.env_override"), _INDUCTOR_PATCH, None):
        patch()


@contextmanager
def _asking_only_a_loaded_ray(questions: Any) -> Iterator[None]:
    """vLLM imports Ray to ask whether it runs in this process."""
    absent_until_imported(questions, "ray")
    yield
