"""A constraint has a budget, and fails alone."""

import asyncio

import pytest

from podllm import InvalidRequest
from podllm.errors import ServerError
from tests.engine.structured.rig import AMBIGUOUS, FREEZING, WORDS, Sequence, optional_keys

pytestmark = pytest.mark.engine

CHOICE = {"choice": ["aye", "nay"]}
ENDLESS = {"json": optional_keys(8000)}


@pytest.fixture(autouse=True)
async def _no_process_of_an_earlier_test(auto, xgrammar):
    for rig in (auto, xgrammar):
        await rig.until_processes(lambda processes: not processes)


@pytest.mark.parametrize(
    "fields",
    [
        *({"regex": one} for one in (FREEZING, WORDS, r"(.{1,80}\n?){1,20}", "(.{0,10}){0,10}x")),
        {"json": {"type": "string", "pattern": WORDS}},
        *({"json": optional_keys(count)} for count in (800, 2000)),
    ],
    ids=range(7),
)
async def test_what_stalls_xgrammar_fits_the_budget_by_default(auto, fields):
    async with auto.sequence(fields) as sequence:
        assert sequence.ramble(seed=0, most=30)


@pytest.mark.parametrize(
    ("fields", "budget", "cause"),
    [
        (ENDLESS, {"compile_seconds": 0.2}, "compiling took over 0.2 s"),
        (ENDLESS, {"megabytes": 8}, "needs over 8 MB"),
        ({"regex": FREEZING}, {"compile_seconds": 1}, "took over"),
    ],
    ids=["time", "memory", "regex"],
)
async def test_a_compile_over_its_budget_is_refused(xgrammar, fields, budget, cause):
    pool = xgrammar.pool(**budget)
    for _ in range(2):
        with pytest.raises(InvalidRequest, match=f"xgrammar: too costly, .*{cause}") as caught:
            async with pool.compiled(fields):
                pass
        assert caught.value.param == "structured_outputs"
        assert not xgrammar.server.children()


async def test_a_token_over_its_budget_ends_only_its_constraint(auto):
    from podllm.engine.structured.remote import PROCESS_ENDED

    async with auto.sequence(CHOICE) as other, auto.sequence({"grammar": AMBIGUOUS}) as costly:
        assert not costly.takes("#" + " on" * 20)
        assert costly.stop_reason == PROCESS_ENDED
        assert "one token took over 0.25 s" in await costly.constraint.cause_of_end()
        assert other.takes("aye")


async def test_a_jobs_sequences_share_a_budget_for_each_step(auto, tokenizer):
    pool = auto.pool(step_seconds=0, free_seconds=0)
    async with pool.compiled({"regex": "[0-9]+"}) as constraint:
        first, second, other = (Sequence(tokenizer, constraint, job) for job in "aab")
        for sequence in (first, second, other):
            assert sequence.takes("1")
            sequence.allowed()
        assert not second.takes("2")
        assert "so many sequences at once" in second.stop_reason
        assert first.takes("234")
        assert other.takes("234")


async def test_costly_compiles_block_no_other_and_end_with_their_last_job(xgrammar):
    pool = xgrammar.pool(compile_seconds=3600, megabytes=16_000)  # So that the first try goes on.

    async def compile_(fields):
        async with pool.compiled(fields):
            pass

    first, second = (asyncio.create_task(compile_(ENDLESS)) for _ in range(2))
    (costly,) = await xgrammar.until_processes(bool)
    first.cancel()
    await compile_(CHOICE)
    assert costly.is_running()
    assert not second.done()
    second.cancel()
    await xgrammar.until_processes(lambda processes: len(processes) == 1)
    assert not costly.is_running()


async def test_only_a_few_idle_constraints_are_kept(auto):
    pool, addresses = auto.pool(), []
    for number in [*range(20), 19, 0]:
        async with pool.compiled({"choice": [str(number)]}) as constraint:
            addresses.append(constraint.address)
    assert addresses[20] == addresses[19]
    assert addresses[21] != addresses[0]
    await auto.until_processes(lambda processes: len(processes) == 16)


async def test_a_killed_process_is_the_hosts_failure_and_is_replaced(auto, tokenizer):
    pool = auto.pool()
    async with pool.compiled(CHOICE) as constraint:
        (process,) = auto.server.children()
        process.kill()
        with pytest.raises(ServerError, match="out of memory"):
            await constraint.cause_of_end()
        assert not Sequence(tokenizer, constraint).takes("aye")
    async with pool.compiled(CHOICE) as constraint:
        assert Sequence(tokenizer, constraint).takes("aye")
