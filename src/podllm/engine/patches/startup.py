"""What a start changes in vLLM."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from importlib import import_module
from typing import Any

from vllm import envs, platforms

from podllm.system.fork_safety import may_fork
from podllm.system.patching import replaced
from podllm.system.processes import in_fork
from podllm.vllm_releases import speed_ups_apply


def declare_variables(names: Iterable[str]) -> None:
    """Keep vLLM from warning of podllm's own `VLLM_*` variables as unknown."""
    envs.environment_variables.update({name: lambda: None for name in names})


def assume_cpu() -> None:
    """Give vLLM a device, without which its parser cannot be built."""
    platforms.current_platform = import_module("vllm.platforms.cpu").CpuPlatform()


def inspecting_models_quickly() -> AbstractContextManager[None]:
    """A speed-up: inspect a model's class in a fork. A new interpreter would import vLLM again."""
    # The class may use CUDA as it is imported, so what rules out a forked engine holds here too.
    if not (speed_ups_apply() and may_fork()):
        return nullcontext()
    registry = import_module("vllm.model_executor.models.registry")
    return replaced(registry, "_run_in_subprocess", in_fork)


@contextmanager
def tokenizer_copies_put_off(calls: list[Callable[[], object]]) -> Iterator[None]:
    """A speed-up: add vLLM's copying of the tokenizer to `calls`, to be made before it is used."""
    from vllm.tokenizers.hf import maybe_make_thread_pool

    def put_off(*args: Any, **options: Any) -> None:
        calls.append(partial(maybe_make_thread_pool, *args, **options))

    with ExitStack() as patches:
        for home in map(import_module, ("vllm.renderers.hf", "vllm.renderers.base")):
            if hasattr(home, "maybe_make_thread_pool"):
                patches.enter_context(replaced(home, "maybe_make_thread_pool", put_off))
        yield
