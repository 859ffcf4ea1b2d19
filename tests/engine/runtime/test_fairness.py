import asyncio
from contextlib import AsyncExitStack

from podllm.engine.runtime.fairness import BatchSlots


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
