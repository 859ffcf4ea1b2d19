"""Loads and removes adapters inside one of the engine's workers, while it generates.

vLLM's own `add_lora` stops every job for as long as it reads, accepts weights that match no layer,
and after a failure keeps half an adapter.
"""

from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from vllm.lora.model_manager import LRUCacheLoRAModelManager
from vllm.lora.request import LoRARequest
from vllm.lora.worker_manager import WorkerLoRAManager
from vllm.platforms import current_platform

from podllm.engine.lora.layers import Layers, read_shapes
from podllm.engine.lora.patch_rows import keep_rows_apart
from podllm.engine.lora.weights import UnfitAdapter, check_weights, describe_failure
from podllm.system.patching import require, wrap

require(
    "load adapters beside running jobs",
    lambda: (
        WorkerLoRAManager._load_adapter,
        LRUCacheLoRAModelManager._create_merged_loras_inplace,
        LRUCacheLoRAModelManager._get_lora_layer_weights,
    ),
)
_READS_AT_ONCE = 4


class WorkerAdapters:
    """Failures are returned: one that is raised would put several workers' answers out of step."""

    def __init__(self, worker: Any) -> None:
        self._worker = worker
        self._loader = worker.model_runner.lora_manager
        self._manager = self._loader._adapter_manager
        self._threads = ThreadPoolExecutor(_READS_AT_ONCE, "podllm-adapters")
        self._layers: Future[Layers] | None = None
        self._reads: dict[int, Future[Any]] = {}
        self._requests: dict[int, Any] = {}
        self._removed: set[int] = set()

    def start(self) -> None:
        keep_rows_apart(self._worker)
        wrap(self._loader, "set_active_adapters", self._activate_for_step, "remove an adapter")

    def read(self, name: str, number: int, folder: str) -> None:
        self._layers = self._layers or self._threads.submit(Layers, self._worker.model_config)
        request = self._requests[number] = LoRARequest(name, number, folder)
        self._reads[number] = self._threads.submit(self._read, request, self._layers)

    def has_read(self, number: int) -> bool:
        return self._reads[number].done()

    def judge(self, number: int) -> dict[str, Any]:
        """Its `problem`, whether it `applies` to this worker's layers, and its `unused` weights."""
        if error := self._reads[number].exception():
            return {"problem": describe_failure(error)}
        adapter = self._reads[number].result()
        manager = self._manager
        used = {id(manager._get_lora_layer_weights(adapter, name)) for name in manager.modules}
        unused = [name for name, weights in adapter.loras.items() if id(weights) not in used]
        return {
            "applies": len(unused) < len(adapter.loras) or bool(adapter.modules_to_save),
            # These are half of a layer's experts, and have been joined to the other half.
            "unused": [name for name in unused if not name.endswith(".base_layer")],
        }

    def add(self, number: int) -> str | None:
        """Copies it to the device once, so that whatever can fail does so outside a step."""
        try:
            if len(self._manager) >= self._manager.capacity:
                self._manager.remove_oldest_adapter()
            self._manager._registered_adapters[number] = self._reads.pop(number).result()
            self._manager.activate_adapter(number)
        except Exception as error:
            return describe_failure(error)
        return None

    def remove(self, number: int) -> None:
        self._reads.pop(number, None)
        self._requests.pop(number, None)
        self._removed.add(number)
        self._manager.remove_adapter(number)

    def _read(self, request: Any, layers: Future[Layers]) -> Any:
        current_platform.set_device(self._worker.device)  # Or pinning memory would open GPU 0.
        # Transformers may lack this architecture. Then vLLM's own checks are all that there is.
        if not layers.exception():
            (file,) = Path(request.lora_path).glob("adapter_model.*")
            if misfit := layers.result().misfit(read_shapes(file)):
                raise UnfitAdapter(misfit)
        adapter = self._loader._load_adapter(request)
        check_weights(adapter.loras.values())
        self._manager._create_merged_loras_inplace(adapter)
        return adapter

    def _activate_for_step(
        self, activate: Any, requests: set[Any], mapping: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        """A job that has ended can stay in the batch for a few steps, and outlive its adapter.

        It goes on without one, since vLLM would die looking for the files.
        """
        if not self._removed.isdisjoint(numbers := mapping.prompt_mapping):
            requests = {one for one in requests if one.lora_int_id not in self._removed}
            # In a set, vLLM 0.32 lets the removed one hide a new one of the same name.
            requests |= {self._requests[one] for one in numbers if one in self._requests}
            mapping = replace(
                mapping,
                index_mapping=self._without_removed(mapping.index_mapping),
                prompt_mapping=self._without_removed(numbers),
            )
        return activate(requests, mapping, *args, **kwargs)

    def _without_removed(self, numbers: Iterable[int]) -> list[int]:
        return [0 if number in self._removed else number for number in numbers]


adapters_of = cache(WorkerAdapters)
