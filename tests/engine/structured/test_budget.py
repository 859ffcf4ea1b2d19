"""A constraint has a budget, and fails alone."""

import asyncio
import json
import multiprocessing
from contextlib import AsyncExitStack
from typing import Annotated, Literal
from unittest import mock

import pytest
from pydantic import Field, TypeAdapter, create_model

from podllm import InvalidRequest
from tests.engine.structured.rig import (
    AMBIGUOUS,
    FREEZING,
    WORDS,
    Batch,
    open_rig,
    optional_keys,
    until,
)

pytestmark = pytest.mark.engine

CHOICE = {"regex": "aye|nay"}  # A list of them would not go to the pool.
DIGITS = {"grammar": 'root ::= "1" "2" "3" "4"'}
EXPLOSIVE = AMBIGUOUS.replace("=", '= "123" |', 1)
SLOW_TO_LOAD = {"json": optional_keys(2500)}
ENDLESS = {"json": optional_keys(8000)}


def nested(depth):
    """A tag that can split a run of letters in very many ways."""
    tag = {"type": "const_string", "value": "a"}
    for _ in range(depth):
        tags = [{"begin": "", "content": tag, "end": ""}]
        tag = {"type": "tags_with_separator", "tags": tags, "separator": "", "at_least_one": True}
    return json.dumps({"type": "structural_tag", "format": tag})


async def compile_(pool, fields):
    async with pool.compiled(fields) as path:
        return path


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


async def test_a_sequence_that_outgrows_the_engines_limits_goes_on_in_the_pool(auto):
    async with auto.sequence({"regex": f"[12][34]{FREEZING}"}) as sequence:
        assert sequence.takes("1")
        assert not sequence.grammar.is_in_pool
        assert sequence.takes("3 and so on")
        assert sequence.grammar.is_in_pool
        assert not sequence.takes([auto.tokenizer.eos_token_id])
        assert sequence.takes([*sequence.encode("x"), auto.tokenizer.eos_token_id])


@pytest.mark.parametrize(
    "fields",
    [
        {"regex": "[12][34]a{100000000}"},
        {"regex": "[12][34]" + "a?" * 3000},
        {"structural_tag": nested(30)},
    ],
    ids=["forced", "optional", "ambiguous"],
)
async def test_what_is_quick_to_begin_and_then_costly_leaves_the_engine(auto, fields):
    async with auto.sequence(fields) as sequence:
        for _ in range(100):
            token = max(sequence.allowed())
            if not sequence.grammar.accept_tokens("", [token]) or sequence.grammar.is_in_pool:
                break
        assert sequence.grammar.constraint.new_matcher
        assert sequence.grammar.is_in_pool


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
        with pytest.raises(InvalidRequest, match=f"too costly, .*{cause}") as caught:
            await compile_(pool, fields)
        assert caught.value.param == "structured_outputs"


async def test_a_costly_token_fails_only_its_job_among_those_with_its_grammar(auto):
    batch = Batch(auto)
    async with auto.usual_pool.compiled({"grammar": EXPLOSIVE}) as path:
        other, costly = await batch.add(path, job=1), await batch.add(path, job=2)
        assert other.takes("1")
        for token in costly.encode("#" + " on" * 20):
            batch.masks([other, costly])
            if not costly.grammar.accept_tokens("", [token]):
                break
        assert "one token took over 0.25 s" in costly.request.stop_reason
        assert other.grammar.accept_tokens("", other.encode("2"))
        assert other.allowed() == other.encode("3")


async def test_many_costly_tokens_in_one_step_rebuild_the_other_matchers_once(auto):
    from podllm.engine.structured.masks import MaskFiller

    follow, started = MaskFiller._follow, multiprocessing.get_context("fork").Value("i", 0)

    def counting(self, order, guard):
        started.value += order[1] == 1
        return follow(self, order, guard)

    with mock.patch.object(MaskFiller, "_follow", counting), open_rig(auto.tokenizer) as rig:
        batch = Batch(rig, mask_seconds=0.05)
        async with rig.usual_pool.compiled({"grammar": EXPLOSIVE}) as path:
            other, *costly = sequences = [await batch.add(path, job) for job in range(1, 6)]
            for sequence in costly:
                assert sequence.grammar.accept_tokens("", sequence.encode("#" + " on" * 20))
            batch.masks(sequences)
            assert all("one token took" in str(one.grammar.failure) for one in costly)
            assert started.value == 2
            assert other.takes("123")


async def test_a_slow_load_shares_no_process_with_ordinary_grammars(auto):
    batch, sequences = Batch(auto), []
    grammars = [{"grammar": f'root ::= "{number}"'} for number in range(4)]
    async with AsyncExitStack() as jobs:
        for fields in (SLOW_TO_LOAD, *grammars):
            path = await jobs.enter_async_context(auto.usual_pool.compiled(fields))
            sequences.append(await batch.add(path))
        assert all(one.allowed() for one in sequences)
    slow, *others = (one.grammar.constraint.process for one in sequences)
    assert slow not in others


@pytest.mark.parametrize("fields", [{"regex": "[0-9]+"}, DIGITS], ids=["engine", "pool"])
async def test_a_jobs_sequences_share_a_budget_for_each_step(auto, fields):
    batch = Batch(auto, step_seconds=0, free_seconds=0)
    async with auto.usual_pool.compiled(fields) as path:
        first, second, other = sequences = [await batch.add(path, job) for job in (1, 1, 2)]
        assert batch.step(sequences, *first.encode("1")) == [True, False, True]
        assert "so many sequences at once" in second.request.stop_reason
        assert first.takes("234")
        assert other.takes("234")


async def test_costly_compiles_block_no_other_and_end_with_their_last_job(xgrammar):
    pool = xgrammar.pool(compile_seconds=3600, megabytes=16_000, quick_seconds=3600)
    with xgrammar.new_processes() as started:
        first, second = (asyncio.create_task(compile_(pool, ENDLESS)) for _ in range(2))
        await until(lambda: len(started()) == 2)  # The first has passed it on.
        costly = max(started(), key=lambda one: (one.create_time(), one.pid))
    first.cancel()
    await compile_(pool, CHOICE)
    assert costly.is_running()
    assert not second.done()
    second.cancel()
    await until(lambda: not costly.is_running())


async def test_a_choice_passes_any_number_of_costly_compiles_also_once_they_are_cancelled(auto):
    pool = auto.pool(compile_seconds=3600, megabytes=16_000)
    grammars = ({"grammar": f"root ::= ([^a]{{0,90}}){{0,{900 + one}}}"} for one in range(12))
    costly = [asyncio.create_task(compile_(pool, one)) for one in grammars]
    assert await asyncio.create_task(compile_(pool, CHOICE))
    assert not any(task.done() for task in costly)
    for task in costly:
        task.cancel()
    assert await compile_(pool, DIGITS)  # It needs the processes that they held.


async def test_discriminated_unions_are_quick_enough_for_the_engine(auto):
    for number in range(12):
        text = Annotated[str, Field(max_length=200 + number)]
        a, b, c = (create_model(one, kind=Literal[one], title=text, body=text) for one in "abc")
        schema = TypeAdapter(Annotated[a | b | c, Field(discriminator="kind")]).json_schema()
        async with auto.sequence({"json": schema}) as sequence:
            assert sequence.takes('{"kind": "b", "title": "On", "body": "and on"}')
            assert not sequence.grammar.is_in_pool


async def test_only_a_few_idle_constraints_are_kept(auto):
    pool = auto.pool()
    paths = [await compile_(pool, {"choice": [str(number)]}) for number in [*range(20), 19, 0]]
    assert paths[20] == paths[19]
    assert paths[21] != paths[0]
    assert sum(path.exists() for path in set(paths)) == 16


async def test_killed_processes_are_replaced_and_no_job_notices(auto):
    pool, batch = auto.pool(), Batch(auto)
    with auto.new_processes() as started:
        async with pool.compiled(DIGITS) as path:
            sequence = await batch.add(path)
            assert sequence.takes("12")
            for process in started():
                process.kill()
            assert sequence.takes("3")
            assert sequence.allowed() == sequence.encode("4")
            assert await compile_(pool, {"grammar": 'root ::= "new"'})
            assert await pool.validate({"json": {"const": 1}}, "1") is None


async def test_without_a_fork_server_only_the_pools_sequences_fail(tokenizer):
    from podllm.engine.structured.grammar import PROCESS_LOST

    with open_rig(tokenizer) as rig:
        async with rig.sequence(DIGITS) as pooled, rig.sequence({"regex": "[0-9]+"}) as other:
            children = rig.process.children()
            for process in (rig.process, *children):
                process.kill()
            await until(lambda: rig.process.status() == "zombie")
            assert rig.usual_batch.step([pooled, other], *other.encode("1")) == [False, True]
            assert pooled.request.stop_reason == PROCESS_LOST
