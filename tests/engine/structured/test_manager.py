"""vLLM's own manager, with constraints in the engine and in the pool in one batch."""

import gc
import random
from contextlib import AsyncExitStack
from multiprocessing.connection import Connection
from unittest import mock

import pytest

from tests.engine.structured.rig import Batch, tokens_in

pytestmark = pytest.mark.engine


async def test_a_large_batch_takes_one_round_trip_to_each_of_a_few_processes(auto, tokenizer):
    batch, pool, sequences = Batch(auto), auto.pool(), []
    kinds = ["[12][34]{}", 'root ::= [56] [78] "{}"']
    async with AsyncExitStack() as jobs:
        with auto.new_processes() as started:
            for number in range(40):
                fields = {("regex", "grammar")[number % 2]: kinds[number % 2].format(number)}
                path = await jobs.enter_async_context(pool.compiled(fields))
                sequences += [await batch.add(path, job=1 + number) for _ in range(4)]
                assert await pool.validate({"json": {"const": number}}, str(number)) is None
            assert len(started()) <= 8

        def allowed(draft):
            with mock.patch.object(Connection, "send", autospec=True) as send:
                send.side_effect = send_really
                masks = batch.masks(sequences, tokenizer.encode(draft))
            assert send.call_count == 2
            return [tokenizer.decode(tokens_in(rows[-1])) for rows in masks]

        send_really, eos = Connection.send, tokenizer.eos_token
        assert allowed("5") == ([eos] * 4 + ["78"] * 4) * 20
        assert allowed("") == (["12"] * 4 + ["56"] * 4) * 20
        for sequence, digit in zip(sequences, "11116666" * 20, strict=True):
            assert batch.manager.accept_tokens(sequence.request, tokenizer.encode(digit))
        assert allowed("") == (["34"] * 4 + ["78"] * 4) * 20


async def test_an_ended_sequence_leaves_nothing_in_the_engine(auto):
    batch = Batch(auto)
    async with auto.usual_pool.compiled({"regex": "[0-9]+"}) as path:
        gc.disable()  # The engine seldom collects.
        try:
            assert (await batch.add(path)).takes("12")
            assert not batch.manager._masks._filler.matchers
        finally:
            gc.enable()


@pytest.mark.parametrize(
    "fields",
    [
        {"regex": "(x [ab] ){8}[0-9]"},
        {"json": {"type": "array", "items": {"enum": ["one and", "one or"]}, "minItems": 4}},
        {"grammar": 'root ::= ("x " [ab] " "){8} [0-9]'},
        {"choice": ["one and one and two", "one and one or two", "one and", "one or one"]},
    ],
    ids=["regex", "schema", "grammar", "choices"],
)
async def test_drafts_leave_no_trace_in_the_masks(auto, fields):
    chance, batch = random.Random(0), auto.usual_batch
    for seed in range(4):
        async with auto.sequence(fields) as first, auto.sequence(fields) as other:
            answer, wrong = first.ramble(seed, most=40), other.ramble(seed + 9, most=40)
        async with auto.sequence(fields) as plain, auto.sequence(fields) as drafting:
            for at, token in enumerate(answer):
                draft = chance.choice([answer, wrong])[at : at + 3]
                masks = batch.masks([drafting], drafting.grammar.validate_tokens(draft))
                assert tokens_in(masks[0, 0]) == plain.allowed()
                assert all(one.grammar.accept_tokens("", [token]) for one in (plain, drafting))


async def test_a_rejected_draft_does_not_lend_its_mask_to_a_like_token(auto):
    from podllm.engine.structured.backends import Backends, Compiled

    grammar = 'start: "a" T "e" | "i" T "o"\nT: /t+/'
    new_matcher = Backends(auto.config, auto.tokenizer).load(Compiled("guidance", grammar, False))
    at, it, te, to = auto.tokenizer.convert_tokens_to_ids(["at", "it", "te", "to"])
    matcher = new_matcher(frozenset())
    matcher.accept(at)
    assert te in tokens_in(matcher.mask())
    matcher.rollback(1)
    matcher.accept(it)
    assert {te, to}.intersection(tokens_in(matcher.mask())) == {to}
