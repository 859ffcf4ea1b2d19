"""How the front end reaches `patch_worker.py` in each of the engine's workers."""

from collections.abc import Collection
from typing import Any

from vllm.entrypoints.serve.engine.serving import BaseServing
from vllm.v1.worker.worker_base import WorkerBase

from podllm.system.patching import wrap

_METHOD = "podllm_adapters"


def offer_adapter_calls() -> None:
    """Call it in each of the engine's processes. WORKER_EXTENSION_CLS stays free for others."""
    setattr(WorkerBase, _METHOD, _answer)


def _answer(worker: Any, method: str, *args: Any) -> Any:
    from podllm.engine.lora.patch_worker import adapters_of  # The import may open CUDA.

    return getattr(adapters_of(worker), method)(*args)


async def call_workers(llm: Any, method: str, *args: Any) -> list[Any]:
    """Each worker's answer, between two steps. `llm.collective_rpc` gives only one replica's."""
    call = "collective_rpc", _METHOD, None, (method, *args), None
    return [one for each in await llm.engine_core.call_utility_all_async(*call) for one in each]


def apply_only_by_name(adapters: Collection[str]) -> None:
    """vLLM would apply an adapter called `text` to every chat that has a part of that type."""

    def message_types(original: Any, /, *args: Any, **kwargs: Any) -> set[str]:
        return {kind for kind in original(*args, **kwargs) if kind not in adapters}

    wrap(BaseServing, "_get_message_types", message_types, "apply an adapter only by its name")
