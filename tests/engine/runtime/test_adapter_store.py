from pathlib import Path

import pytest

from podllm import ServerError
from podllm.config import Settings
from podllm.engine.lora.store import AdapterStore
from podllm.models.adapter_copy import NO_ROOM, AdapterCopy


class AnySlots:
    served, capacity = ("base",), 16

    async def read(self, *_):
        pass

    add = remove = read


async def test_a_full_disk_is_cleared_of_adapters_that_no_job_is_using(monkeypatch):
    folders = []

    async def copy_to_a_disk_for_two(copy):
        if sum(folder.exists() for folder in folders) == 2:
            raise ServerError("Full.", code=NO_ROOM)
        folders.append(Path(copy.target))

    monkeypatch.setattr(AdapterCopy, "make", copy_to_a_disk_for_two)
    store = AdapterStore(AnySlots(), Settings(lora_sources=("org",)), [])
    async with store.use("org/busy"):
        async with store.use("org/idle"):
            pass
        async with store.use("org/new"):
            assert list(store.loaded) == ["org/busy", "org/new"]
            with pytest.raises(ServerError, match="Full"):
                await store.use("org/more").__aenter__()
    await store.close()
    assert not any(folder.exists() for folder in folders)
