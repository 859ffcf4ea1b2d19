"""Finds the adapter that a job names, and puts those of LORA_SOURCES into vLLM."""

import asyncio
import logging
from argparse import Namespace
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from vllm.lora.request import LoRARequest

from podllm.config import Settings
from podllm.engine.lora import runs_on_ray
from podllm.engine.lora.layers import no_matching_layers_message
from podllm.engine.lora.patch_calls import apply_only_by_name, call_workers
from podllm.engine.lora.store import AdapterStore
from podllm.errors import InvalidRequest
from podllm.models.locate import CacheDirs

log = logging.getLogger(__name__)

_ASK_EVERY = 0.1


async def start_adapters(llm: Any, app: Any, args: Namespace, settings: Settings) -> "Adapters":
    if args.enable_lora and not runs_on_ray(args):
        await call_workers(llm, "start")
    return Adapters(llm, app.state.openai_serving_models, args, settings)


class Adapters:
    """The store's `Slots`, on vLLM."""

    def __init__(self, llm: Any, models: Any, args: Namespace, settings: Settings) -> None:
        self.served = [*(model.name for model in models.base_model_paths), *models.lora_requests]
        self._llm = llm
        self._models = models
        self._requests: dict[str, Any] = {}
        self._store: AdapterStore | None = None
        if settings.lora_sources:
            in_memory = llm.vllm_config.lora_config.max_cpu_loras
            self.capacity = max(1, in_memory - len(models.lora_requests))
            searched = CacheDirs.of(settings, args.download_dir).searched
            caches = () if settings.refresh_model else searched
            self._store = AdapterStore(self, settings, list(map(str, caches)))
            apply_only_by_name(self._store.loaded)

    @asynccontextmanager
    async def use(self, name: object) -> AsyncIterator[Any]:
        """Yield the `LoRARequest` for a job's `model`. vLLM's routes find it too, in the block."""
        if not isinstance(name, str):
            yield None
        elif self._store is None or name in self.served:
            yield self._models.lora_requests.get(name)
        else:
            async with self._store.use(name):
                yield self._models.lora_requests[name]

    async def close(self) -> None:
        if self._store:
            await self._store.close()

    async def read(self, name: str, folder: str) -> None:
        number = self._models.lora_id_counter.inc(1)
        self._requests[folder] = LoRARequest(name, number, folder)
        await call_workers(self._llm, "read", name, number, folder)
        while not all(await call_workers(self._llm, "has_read", number)):
            await asyncio.sleep(_ASK_EVERY)
        verdicts = await call_workers(self._llm, "judge", number)
        self._refuse(folder, [verdict.get("problem") for verdict in verdicts])
        # In a pipeline, each worker has only some of the layers.
        unused = sorted(set.intersection(*(set(verdict["unused"]) for verdict in verdicts)))
        if not any(verdict["applies"] for verdict in verdicts):
            self._refuse(
                folder, [no_matching_layers_message(unused[0] if unused else "base_layer")]
            )
        if unused:
            log.warning(
                "vLLM leaves out %d of the layers in the adapter %s, such as %s.",
                *(len(unused), name, unused[0]),
            )

    async def add(self, folder: str) -> None:
        request = self._requests[folder]
        self._refuse(folder, await call_workers(self._llm, "add", request.lora_int_id))
        self._models.lora_requests[request.lora_name] = request

    async def remove(self, folder: str) -> None:
        if request := self._requests.pop(folder, None):
            self._models.lora_requests.pop(request.lora_name, None)
            await call_workers(self._llm, "remove", request.lora_int_id)

    def _refuse(self, folder: str, problems: list[str | None]) -> None:
        if problem := next(filter(None, problems), None):
            name = self._requests[folder].lora_name
            problem = problem.replace(folder, name).replace("max_lora_rank", "MAX_LORA_RANK")
            raise InvalidRequest(f"The adapter '{name}' {problem}", "model")
