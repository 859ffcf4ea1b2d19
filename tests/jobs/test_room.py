"""How many jobs the engine has room for."""

import asyncio
from contextlib import ExitStack

import pytest

from podllm.jobs.room import MAX_WIDE_JOBS, MIN_RAMP_STEP, Room, StepStats, current_reservation


@pytest.fixture
async def hold():
    """Puts jobs of these widths into a room, and returns what ends each."""
    with ExitStack() as everything:

        def hold_jobs(room, *widths):
            stays = []
            for width in widths:
                current_reservation.set(room.reserve())
                stays.append(everything.enter_context(ExitStack()))
                stays[-1].enter_context(room.holding(width))
            return stays

        yield hold_jobs


async def test_the_batch_doubles_until_it_is_full(hold):
    room, held = Room(200), [0]
    while (free := room.free()) > 0:
        hold(room, *[1] * free)
        assert room.free() == 0
        held.append(room.jobs)
        room.on_step(StepStats(running=room.jobs))
    assert held == [0, 32, 64, 128, 200]


async def test_offline_as_many_sequences_may_wait_as_are_running(hold):
    room = Room(256)
    room.queues_a_batch = True
    assert room.free() == MIN_RAMP_STEP
    hold(room, *[16] * 20)
    room.on_step(StepStats(running=256, waiting=64))
    assert room.free() == 12
    room.on_step(StepStats(running=160, waiting=160, cache_used=0.99))
    assert room.free() == 0


async def test_a_job_on_its_way_in_has_its_place():
    room = Room(4)
    reserved = room.reserve()
    assert room.free() == 3
    room.release(reserved)
    assert room.free() == 4


@pytest.mark.parametrize(
    ("cache", "context", "first"), [(4096, 2048, 2), (1000, 1000, 1), (130_000, 130_000, 31)]
)
async def test_an_idle_engine_expects_long_jobs(cache, context, first):
    assert Room(256, cache, context).free() == first


@pytest.mark.parametrize(
    ("step", "free"),
    [
        (StepStats(running=10, cache_used=0.01), MIN_RAMP_STEP),
        (StepStats(running=10, cache_used=0.6), 5),
        (StepStats(running=10, cache_used=0.95), 0),
        (StepStats(running=9, waiting=1, cache_used=0.01), -1),
    ],
)
async def test_the_cache_and_the_engines_own_queue_limit_it(hold, step, free):
    hold(room := Room(256), *[1] * 10)
    room.on_step(step)
    assert room.free() == free


async def test_after_a_preemption_the_batch_stays_smaller_until_the_engine_is_idle(hold):
    stays = hold(room := Room(256), *[1] * 10)
    room.on_step(StepStats(running=6, waiting=4, preempted=4, cache_used=1))
    for stay in stays[:8]:
        stay.close()
    room.on_step(StepStats(running=2, cache_used=0.01))
    assert room.free() == round(8 - 2 + room.prefetch_count)
    for stay in stays:
        stay.close()
    assert room.free() == round(MIN_RAMP_STEP + room.prefetch_count)


async def test_cancelled_jobs_free_their_room_without_another_step(hold):
    stays = hold(room := Room(2), 1, 1, 1)
    room.on_step(StepStats(running=2, waiting=1, cache_used=1))
    for stay in stays:
        stay.close()
    assert room.free() >= 2


@pytest.mark.parametrize(("stay", "ahead"), [(0.01, 20), (16, 0)])
async def test_it_stays_ahead_by_the_rate_at_which_jobs_end(hold, stay, ahead):
    room = Room(32)
    room.round_trip = 0.04
    for _ in range(32):
        (ending,) = hold(room, 1)
        current_reservation.get().since -= stay
        ending.close()
    hold(room, *[1] * 32)
    room.on_step(StepStats(running=32))
    assert room.free() == ahead


@pytest.mark.parametrize(("reading", "low", "high"), [(0.05, 1.5, 2), (60, 1.5, 2), (0, 0.9, 1.1)])
async def test_it_stays_further_ahead_when_jobs_are_slow_to_read(reading, low, high):
    room = Room(32)
    room.round_trip = 0.04
    for _ in range(64):
        current_reservation.set(reserved := room.reserve())
        reserved.taken -= reading
        with room.holding(1):
            pass
    assert low < room.prefetch_count / 40 < high  # 64 jobs in four round trips would make it 40.


async def test_an_engine_that_has_just_run_dry_is_still_expected_to_be_quick(hold):
    room = Room(32)
    for stay in hold(room, *[1] * 32):
        stay.close()
    room.round_trip = 60  # The memory of the rate lasts for several of these.
    busy = room.prefetch_count
    await asyncio.sleep(0.05)  # The loop's timers run in order, so the jobs' own have by now.
    assert room.prefetch_count == pytest.approx(busy, rel=0.1)


@pytest.mark.parametrize(
    "step", [StepStats(running=28), StepStats(running=1, waiting=27, cache_used=1)]
)
async def test_one_wide_job_keeps_no_other_out(hold, step):
    hold(room := Room(32), 1000)
    room.on_step(step)
    assert room.free() == MAX_WIDE_JOBS - 1


async def test_wide_jobs_are_not_hoarded(hold):
    hold(room := Room(256), *[64] * MAX_WIDE_JOBS)
    room.on_step(StepStats(running=224))
    assert room.free() <= 0
