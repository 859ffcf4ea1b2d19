import asyncio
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


@pytest.fixture
async def store(monkeypatch):
    """Its `copied` lists the adapters that were fetched, with the copies on disk at each time."""

    async def copy(copy):
        folders.append(Path(copy.target))
        store.copied.append((copy.name, sum(folder.exists() for folder in folders)))
        await asyncio.sleep(0)

    monkeypatch.setattr(AdapterCopy, "make", copy)
    store, folders = AdapterStore(slots := AnySlots(), Settings(lora_sources=("org",)), []), []
    slots.capacity, store.copied = 2, []
    yield store
    await store.close()


async def test_a_burst_of_new_adapters_waits_for_room(store):
    engine = asyncio.Lock()

    async def job(name):
        async with store.use(name), engine:
            assert len(store.loaded) <= 2
            await asyncio.to_thread(int)

    await asyncio.gather(*(job(f"org/{number}") for number in range(120)))
    assert len(store.copied) == 120
    assert max(on_disk for _, on_disk in store.copied) <= 2 + 8


async def test_steady_traffic_on_a_full_store_keeps_no_adapter_out(store):
    async def steady(name):
        earlier = store.use(name)
        await earlier.__aenter__()
        started.release()
        while not newcomer.done():
            await (later := store.use(name)).__aenter__()
            await earlier.__aexit__(None, None, None)
            earlier = later
            await asyncio.sleep(0)
        await earlier.__aexit__(None, None, None)

    async def come_later():
        await started.acquire()
        async with store.use("org/new"):
            return sorted(store.loaded)

    started = asyncio.Semaphore(0)
    async with store.use("org/endless"):
        newcomer = asyncio.create_task(come_later())
        await asyncio.wait_for(steady("org/busy"), 60)
    assert newcomer.result() == ["org/busy", "org/endless", "org/new"]


async def test_an_adapter_whose_jobs_were_cancelled_before_its_turn_is_not_fetched(store):
    store._download_turns = turns = asyncio.Semaphore(0)  # Other downloads hold them all.
    job = asyncio.create_task(store.use("org/unwanted").__aenter__())
    await asyncio.sleep(0)
    job.cancel()
    await asyncio.wait([job])
    turns.release()
    async with store.use("org/wanted"):
        assert [name for name, _ in store.copied] == ["org/wanted"]
