"""The adapters that jobs have asked for: each is loaded once, and dropped when least used."""

import asyncio
import logging
import shutil
import tempfile
import time
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from typing import Any, Protocol

from podllm.config import Settings
from podllm.errors import InvalidRequest, ServerError
from podllm.fields.casts import show
from podllm.models.adapter_copy import NO_ROOM, AdapterCopy
from podllm.models.adapter_sources import AdapterSources

log = logging.getLogger(__name__)

_DOWNLOADS_AT_ONCE = 8
_COPIES_AT_ONCE = 4


class Slots(Protocol):
    """The engine's side. An adapter goes by the folder that holds its files."""

    served: list[str]
    """The model's names, and those of LORA_MODULES."""
    capacity: int

    async def read(self, name: str, folder: str) -> None:
        """Read and check it, without taking another's place. Raises `InvalidRequest`."""

    async def add(self, folder: str) -> None: ...

    async def remove(self, folder: str) -> None:
        """After this, the engine never reads the folder."""


class AdapterStore:
    def __init__(self, slots: Slots, settings: Settings, caches: list[str]) -> None:
        self.loaded: dict[str, str] = {}
        """Each one's folder, the least recently used first."""
        self._slots = slots
        self._sources = AdapterSources.of(settings)
        self._max_bytes = settings.max_adapter_bytes
        self._caches = caches
        self._loading: dict[str, asyncio.Task[None]] = {}
        self._users: dict[asyncio.Future[None], str] = {}
        """For each job, a future of its end, and the adapter that it uses or waits for."""
        self._tasks: set[asyncio.Task[None]] = set()
        self._folders: set[str] = set()
        self._download_turns = asyncio.Semaphore(_DOWNLOADS_AT_ONCE)
        self._copy_turns = asyncio.Semaphore(_COPIES_AT_ONCE)
        self._adding = asyncio.Lock()

    @asynccontextmanager
    async def use(self, name: str) -> AsyncIterator[None]:
        """The adapter stays loaded during the block."""
        self._users[end := asyncio.get_running_loop().create_future()] = name
        try:
            if name not in self.loaded:
                if name not in self._loading:
                    self._loading[name] = self._begin(self._load(name))
                # A job that is cancelled leaves the load to the others, or to its own retry.
                await asyncio.shield(self._loading[name])
            yield
        finally:
            del self._users[end]
            end.set_result(None)
            if name in self.loaded:
                self.loaded[name] = self.loaded.pop(name)
            self._keep(self._slots.capacity)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        for folder in self._folders:
            shutil.rmtree(folder, ignore_errors=True)

    async def _load(self, name: str) -> None:
        began, folder = time.monotonic(), None
        try:
            paths = await asyncio.to_thread(self._sources.files, name)
            if not paths and not self._sources.on_hub(name):
                raise self._unknown(name)
            async with self._copy_turns if paths else self._download_turns:
                if name not in self._users.values():  # Its jobs have been cancelled.
                    return
                # A new path each time, since vLLM's prefix cache goes by it.
                self._folders.add(folder := tempfile.mkdtemp(prefix="podllm-adapter-"))
                await self._copy(AdapterCopy(name, paths, self._caches, folder, self._max_bytes))
                await self._slots.read(name, folder)
                async with self._adding:
                    await self._make_room()
                    await self._slots.add(folder)
        except Exception:
            if folder:
                await self._discard(folder)
            raise
        finally:
            del self._loading[name]
        self.loaded[name] = folder
        self._keep(self._slots.capacity)
        log.info("Loaded the adapter %s in %.1f s.", name, time.monotonic() - began)

    async def _copy(self, copy: AdapterCopy) -> None:
        while True:
            try:
                return await copy.make()
            except ServerError as error:
                if error.code != NO_ROOM or not (drops := self._keep(len(self.loaded) - 1)):
                    raise
                await asyncio.gather(*drops)

    async def _make_room(self) -> None:
        """Drop an adapter, waiting for one to be idle, but only for the jobs that use them now.

        Steady traffic may never leave one idle, and the store then goes past its capacity.
        """
        earlier = {end: name for end, name in self._users.items() if name in self.loaded}
        while len(set(earlier.values())) >= self._slots.capacity:
            _, going = await asyncio.wait(earlier, return_when=asyncio.FIRST_COMPLETED)
            earlier = {end: earlier[end] for end in going}
        await asyncio.gather(*self._keep(self._slots.capacity - 1))

    def _keep(self, count: int) -> list[asyncio.Task[None]]:
        """Drop the least recently used down to this many, but none that a job is using."""
        drops, in_use = [], set(self._users.values())
        for name in [name for name in self.loaded if name not in in_use]:
            if len(self.loaded) > count:
                drops.append(self._begin(self._drop(name, self.loaded.pop(name))))
        return drops

    async def _drop(self, name: str, folder: str) -> None:
        await self._discard(folder)
        log.info("Dropped the adapter %s, as the least recently used.", name)

    async def _discard(self, folder: str) -> None:
        await self._slots.remove(folder)
        await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)
        self._folders.remove(folder)

    def _begin(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        def on_end(task: asyncio.Task[None]) -> None:
            self._tasks.remove(task)
            if not task.cancelled():
                task.exception()  # It is for the jobs that wait, of which none may be left.

        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(on_end)
        return task

    def _unknown(self, name: str) -> InvalidRequest:
        choices = [*self._slots.served, *(f"{owner}/NAME" for owner in self._sources.owners)]
        wanted = f"model must be one of {', '.join(choices)}"
        if self._sources.folders:
            wanted += ", or an adapter's folder in LORA_SOURCES, with its configuration and weights"
        return InvalidRequest(f"{wanted}, got {show(name)}", "model", 404)
