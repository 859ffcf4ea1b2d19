import asyncio
from contextlib import aclosing
from itertools import pairwise

import pytest

from podllm import ServerError
from podllm.config import Settings
from podllm.jobs.service import MAX_CHUNK_BYTES, Delivery
from podllm.jobs.stream import flush_ms
from podllm.system import strict_json
from tests.support.fake_engine import counted
from tests.support.jobs import joined, texts


def sizes(chunks):
    totals = [0] + [chunk["usage"]["output"] for chunk in chunks]
    return [after - before for before, after in pairwise(totals)]


async def test_an_unstreamed_job_is_one_chunk(make_worker):
    worker = make_worker(use_full_metrics=False)
    choice = {"index": 0, "prompt_index": 0, "text": " 0 1", "tokens": [" 0 1"]}
    assert await worker.run({"prompt": "a b c", "max_tokens": 2}) == [
        {
            "seq": 0,
            "choices": [choice | {"finish_reason": "length"}],
            "usage": {"input": 3, "output": 2},
        }
    ]
    assert worker.reply({"prompt": "a", "stream": "false"}).delivery is Delivery.WHOLE


async def test_only_the_last_chunk_has_metrics_and_a_finish_reason(worker):
    *earlier, last = await worker.run({"prompt": "a", "max_tokens": 9, "stream": True})
    assert [chunk["seq"] for chunk in [*earlier, last]] == [0, 1, 2]
    assert not any("metrics" in c or c["choices"][0]["finish_reason"] for c in earlier)
    assert last["choices"][0]["finish_reason"] == "length"
    assert last["metrics"]["running_jobs"] == 1
    assert last["metrics"].keys() == {
        *("first_token_ms", "total_ms", "tokens_per_s", "cached_tokens", "running_jobs")
    }


@pytest.mark.parametrize(
    ("own", "expected"),
    [
        ({}, [1, 3, 9, 27, 50, 50, 10]),
        ({"batch_size": 60}, [1, 3, 9, 27, 60, 50]),
        ({"min_batch_size": 40, "batch_size_growth_factor": 1}, [40, 40, 40, 30]),
        ({"min_batch_size": 100}, [100, 50]),
    ],
)
async def test_chunks_grow_from_the_minimum_to_the_maximum(make_worker, own, expected):
    job = {"prompt": "a", "max_tokens": 150, "stream": True, **own}
    assert sizes(await make_worker(stream_flush_ms=0).run(job)) == expected


@pytest.mark.parametrize(
    ("given", "jobs", "wait"),
    [({}, 30, 50), ({}, 150, 150), ({}, 1024, 250), ({"stream_flush_ms": 50}, 1024, 50)],
)
def test_only_an_unset_timer_grows_with_the_batch(given, jobs, wait):
    assert flush_ms(Settings(**given), jobs) == wait


async def test_a_waiting_token_leaves_on_the_timer(worker):
    job = {"prompt": "stall", "stream": True, "n": 2, "max_batch_size": 1}
    async with aclosing(worker.reply(job).chunks) as chunks:
        await anext(chunks)
        assert (await anext(chunks))["usage"]["output"] == 2
    job = {"prompt": ["stall"] * 3, "stream": True, "batch_size_growth_factor": 50}
    async with aclosing(worker.reply(job).chunks) as chunks:
        while (await anext(chunks))["usage"]["output"] < 3:
            pass
    assert worker.engine.running == 0


@pytest.mark.parametrize(
    ("own", "expected"), [({}, [1, 299]), ({"batch_size": 100}, [1, 100, 100, 99])]
)
async def test_generation_does_not_wait_for_a_slow_upload(worker, own, expected):
    chunks = worker.reply({"prompt": "a", "max_tokens": 300, "stream": True, **own}).chunks
    first = await anext(chunks)
    await worker.engine.idle.wait()
    assert sizes([first] + [chunk async for chunk in chunks]) == expected


async def test_a_backlog_past_the_result_limit_fails_the_job_and_stops_the_engine(make_worker):
    worker = make_worker(max_result_bytes=100_000)
    chunks = worker.reply({"prompt": "wide", "max_tokens": 1000, "stream": True}).chunks
    await anext(chunks)
    await worker.engine.idle.wait()
    with pytest.raises(ServerError, match="MAX_RESULT_BYTES"):
        _ = [chunk async for chunk in chunks]


@pytest.mark.parametrize("extra", [{}, {"best_of": 2}])
async def test_no_chunk_outgrows_the_platforms_limit(worker, extra):
    job = {"prompt": "wide", "max_tokens": 200, "logprobs": 5, **extra}
    chunks = await worker.run(job | {"stream": True, "min_batch_size": 200})
    assert max(len(strict_json.dumps(chunk)) for chunk in chunks) < MAX_CHUNK_BYTES
    (streamed,), (whole,) = joined(chunks), joined(await worker.run(job))
    assert streamed | {"tokens": None} == whole | {"tokens": None}


async def test_an_unstreamed_result_past_the_limit_fails_with_advice(make_worker):
    error = await make_worker(max_result_bytes=50_000).refusal({"prompt": "wide", "max_tokens": 9})
    assert "Stream this job" in error.message


async def test_what_came_before_a_failure_is_delivered_first(worker):
    reply = worker.reply({"prompt": "fail", "stream": True, "min_batch_size": 5})
    assert texts([await anext(reply.chunks)]) == [" 0"]
    with pytest.raises(ServerError) as caught:
        await anext(reply.chunks)
    assert reply.error_chunk(caught.value)["error"]["type"] == "server_error"


@pytest.mark.parametrize("stream", [False, True])
async def test_cancelling_a_job_stops_every_sequence(worker, stream):
    reading = asyncio.create_task(worker.run({"prompt": ["stall"] * 500, "stream": stream}))
    while worker.engine.running < 64:
        await asyncio.sleep(0)
    reading.cancel()
    await asyncio.wait([reading])
    assert worker.engine.running == 0
    assert worker.engine.calls["render"] == 64


async def test_choices_are_indexed_by_prompt_then_sample_and_prompts_count_once(worker):
    job = {"prompt": ["a", [5, 6, 7]], "n": 2, "max_tokens": 3, "return_token_ids": True}
    (chunk,) = await worker.run(job)
    choices = chunk["choices"]
    assert [(c["index"], c["prompt_index"]) for c in choices] == [(0, 0), (1, 0), (2, 1), (3, 1)]
    assert chunk["usage"] == {"input": 4, "output": 12}
    assert [c.get("usage") for c in choices[2:]] == [{"input": 3, "output": 6}, None]


async def test_with_one_prompt_every_chunk_lists_every_choice(worker):
    job = {"prompt": "a", "n": 3, "max_tokens": 4, "stream": True, "batch_size": 1}
    for chunk in await worker.run(job):
        assert [choice["index"] for choice in chunk["choices"]] == [0, 1, 2]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_prompt_that_does_not_fit_fails_alone(worker, stream):
    job = {"prompt": ["a", "b " * 3000, "c"], "n": 2, "max_tokens": 2, "stream": stream}
    choices = joined(await worker.run(job))
    assert [c["finish_reason"] for c in choices] == ["length"] * 2 + ["error"] * 2 + ["length"] * 2
    assert choices[2]["error"]["type"] == "invalid_request_error"
    assert "too long" in choices[3]["error"]["message"]


async def test_greedy_samples_are_generated_once(worker):
    job = {"prompt": "a", "n": 3, "temperature": 0, "max_tokens": 2, "prompt_logprobs": 0}
    choices = joined(await worker.run(job))
    assert [choice["text"] for choice in choices] == [" 0 1"] * 3
    assert ["prompt_logprobs" in choice for choice in choices] == [True, False, False]
    assert [asked.n for asked in worker.engine.asked] == [1]


async def test_best_of_ranks_by_logprob_and_is_one_chunk_even_when_streamed(worker):
    job = {"prompt": "a", "n": 2, "best_of": 4, "max_tokens": 60, "stream": True, "batch_size": 1}
    (chunk,) = await worker.run(job | {"logprobs": 0, "prompt_logprobs": 0})
    assert [choice["logprobs"][0] for choice in chunk["choices"]] == [-1 / 4, -1 / 3]
    assert chunk["choices"][0]["prompt_logprobs"] == [None]
    (chunk,) = await worker.run(job)
    assert "logprobs" not in chunk["choices"][0]


async def test_the_default_length_is_lowered_to_the_room_left(worker):
    assert texts(await worker.run({"prompt": "a"})) == [counted(1024)]
    (chunk,) = await worker.run({"prompt": "a " * 2045})
    assert chunk["usage"]["output"] == 3
    assert "warnings" not in chunk


async def test_a_length_that_does_not_fit_is_lowered_with_a_warning(worker):
    (chunk,) = await worker.run({"prompt": "a " * 2045, "max_tokens": 10})
    assert chunk["warnings"] == ["max_tokens was lowered from 10 to 3, the most that fits."]


async def test_truncation_to_minus_one_leaves_room_for_the_answer(worker):
    job = {"prompt": "a " * 50_000, "truncate_prompt_tokens": -1, "max_tokens": 48}
    assert (await worker.run(job))[0]["usage"] == {"input": 2000, "output": 48}
