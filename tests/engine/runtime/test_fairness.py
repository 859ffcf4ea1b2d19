import asyncio
from contextlib import AsyncExitStack
from types import SimpleNamespace

import pytest

from podllm.engine.runtime import fairness
from podllm.engine.runtime.fairness import AdapterSlots, BatchSlots


async def hold(slots, job, order, leave):
    async with slots.taken(job, 1):
        order.append(job)
        await leave.acquire()


async def test_a_newcomer_runs_at_once_and_freed_seats_go_to_whoever_has_fewest():
    slots, order, leave = BatchSlots(8), [], asyncio.Semaphore(0)
    jobs = ["big"] * 100 + ["late"] * 3
    tasks = [asyncio.create_task(hold(slots, job, order, leave)) for job in jobs]
    await asyncio.sleep(0)
    assert order == ["big"] * 7 + ["late"]
    for _ in jobs:
        leave.release()
    await asyncio.gather(*tasks)
    assert order[8:10] == ["late", "late"]
    assert len(order) == len(jobs)


async def test_cancelled_sequences_give_back_every_seat():
    slots, order = BatchSlots(8), []
    tasks = [
        asyncio.create_task(hold(slots, "big", order, asyncio.Semaphore(0))) for _ in range(50)
    ]
    await asyncio.sleep(0)
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    async with AsyncExitStack() as taken:
        for _ in range(slots.capacity):
            await taken.enter_async_context(slots.taken("next", 1))
    assert order == ["big"] * 7


class Traffic:
    """Sequences named by an adapter's letter and a number, on an engine that holds two adapters."""

    def __init__(self):
        self.now, self.waits, self.running, self.tasks = 0, 0, set(), {}
        self._slots = AdapterSlots(2, self._on_wait)

    async def start(self, *names):
        self.tasks |= {name: asyncio.create_task(self._run(name)) for name in names}
        await asyncio.sleep(0)

    async def end(self, *names):
        tasks = [self.tasks.pop(name) for name in names]
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        self.running -= set(names)

    async def _run(self, name):
        async with self._slots.taken(name[0]):
            self.running.add(name)
            await asyncio.Event().wait()

    def _on_wait(self):
        self.waits += 1


@pytest.fixture
async def traffic(monkeypatch):
    traffic = Traffic()
    monkeypatch.setattr(fairness, "time", SimpleNamespace(monotonic=lambda: traffic.now))
    await traffic.start("a1", "b1")
    yield traffic
    await traffic.end(*traffic.tasks)


async def test_one_adapter_makes_way_for_a_waiting_one_and_then_has_its_own_turn(traffic):
    await traffic.start("c1", "a2", "b2", "c2")
    assert (traffic.running, traffic.waits) == ({"a1", "b1", "b2"}, 3)
    await traffic.end("a1")
    assert traffic.running == {"b1", "b2", "c1", "c2"}
    await traffic.start("b3", "c3")
    await traffic.end("b1", "b2")
    assert traffic.running == {"c1", "c2", "c3", "a2"}


async def test_an_adapter_does_not_wait_for_the_end_of_one_long_sequence(traffic):
    await traffic.start("c1")
    traffic.now = 3
    await traffic.start("b2")
    await traffic.end("b1")
    assert traffic.running == {"a1", "c1"}


async def test_no_adapter_makes_way_for_a_cancelled_sequence(traffic):
    await traffic.start("c1", "a2")
    await traffic.end("c1")
    assert traffic.running == {"a1", "b1", "a2"}
