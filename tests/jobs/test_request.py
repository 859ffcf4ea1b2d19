import json

import pytest

from tests.support.jobs import FRANCE, joined, texts


def nested(depth):
    value = 1
    for _ in range(depth):
        value = [value]
    return value


async def test_parameters_may_stand_in_input_or_come_as_json_text(worker):
    job = {
        "prompt": "a",
        "max_tokens": "2",
        "sampling_params": json.dumps({"max_tokens": 2, "n": 2}),
    }
    assert texts(await worker.run(job)) == [" 0 1", " 0 1"]


async def test_a_key_of_the_callers_own_is_named_in_a_warning_but_metadata_is_never_read(worker):
    job = {"prompt": "a", "max_tokens": 1, "ref": 1, "route": "66", "metadata": {"x": "\ud800"}}
    (chunk,) = await worker.run(job)
    assert chunk["warnings"] == ["Not fields of input, and so not read: ref, route"]


async def test_a_near_miss_is_the_callers_own_when_the_real_key_is_there_too(worker):
    (chunk,) = await worker.run({"prompt": "a", "prompts": 3, "max_tokens": 1})
    assert "prompts" in chunk["warnings"][0]


@pytest.mark.parametrize(
    ("job", "param", "word"),
    [
        ("Hello", "input", "object"),
        (None, "input", "null"),
        ({}, "prompt", "neither"),
        ({"prompt": "a", "messages": FRANCE}, "messages", "both"),
        ({"promt": "a"}, "promt", "prompt"),
        ({"prompt": "a", "sampling_param": {}}, "sampling_param", "sampling_params"),
        ({"prompt": "a", "temperatrue": 0}, "temperatrue", "temperature"),
        ({"prompt": ""}, "prompt", "empty"),
        ({"prompt": "", "apply_chat_template": True}, "prompt", "empty"),
        ({"prompt": []}, "prompt", "list"),
        ({"prompt": ["a", 5]}, "prompt", "list"),
        ({"prompt": [1, True]}, "prompt", "token ids"),
        ({"prompt": [1, 99999999]}, "prompt", "99999999"),
        ({"prompt": [-1]}, "prompt", "-1"),
        ({"prompt": "a\ud83d"}, "prompt", "surrogate"),
        ({"prompt": "a", "stop": "\ud83d"}, "stop", "surrogate"),
        ({"prompt": "a", "extra_args": {"x": 2**70}}, "extra_args", "64 bits"),
        ({"prompt": [1], "apply_chat_template": True}, "apply_chat_template", "token ids"),
        ({"prompt": "a", "chat_template_kwargs": {"x": 1}}, "chat_template_kwargs", "messages"),
        ({"messages": ["Hi"]}, "messages", "role"),
        ({"messages": FRANCE, "tools": [{}]}, "tools", "OpenAI"),
        ({"messages": FRANCE, "sampling_params": {"tools": [{}]}}, "tools", "OpenAI"),
        ({"prompt": "a", "model": "other"}, "model", "fake, adapter"),
        ({"prompt": "a", "stream": "maybe"}, "stream", "true or false"),
        ({"prompt": "a", "batch_size": 2, "max_batch_size": 3}, "batch_size", "2"),
        ({"prompt": "a", "min_batch_size": 4, "batch_size": 3}, "min_batch_size", "3"),
        ({"prompt": "a", "n": 2, "sampling_params": {"n": 3}}, "n", "twice"),
        ({"prompt": "a", "logit_bias": {"50000": 1}}, "logit_bias", "50000"),
        ({"prompt": "a", "logprobs": 21}, "logprobs", "MAX_LOGPROBS"),
        ({"prompt": "a", "n": 11, "use_beam_search": True}, "n", "MAX_LOGPROBS"),
        ({"prompt": "a " * 2040, "min_tokens": 20}, "min_tokens", "8"),
        ({"prompt": "a " * 2048}, "prompt", "MAX_MODEL_LEN"),
    ],
)
async def test_a_bad_job_is_refused_by_name(worker, job, param, word):
    error = await worker.refusal(job)
    assert error.param == param
    assert word in error.message
    assert not worker.engine.asked


def openai(body):
    return {"openai_route": "/v1/completions", "openai_input": body}


@pytest.mark.parametrize("form", [dict, openai])
@pytest.mark.parametrize(
    ("job", "limit"),
    [
        ({"prompt": ["a"] * 2049, "n": 2}, "MAX_SEQUENCES_PER_JOB"),
        ({"prompt": "a", "n": 4097}, "MAX_SEQUENCES_PER_JOB"),
        ({"prompt": ["a" * 10_000] * 2001}, "MAX_INPUT_BYTES"),
        ({"prompt": "a", "guided_json": {"description": "a" * 256_001}}, "MAX_SCHEMA_BYTES"),
        ({"prompt": "a", "stop": list(map(str, range(65)))}, "64"),
        ({"prompt": "a", "metadata": nested(101)}, "100 levels"),
        ({"prompt": "a", "guided_json": json.dumps({"a": nested(101)})}, "100 levels"),
        ({"prompt": "a" * 100_000}, "MAX_MODEL_LEN"),
        ({"prompt": [1] * 100_000}, "MAX_MODEL_LEN"),
    ],
)
async def test_input_past_a_limit_is_refused_before_any_work(worker, form, job, limit):
    assert limit in (await worker.refusal(form(job))).message
    assert not worker.engine.calls
    assert not worker.engine.asked


async def test_a_conversation_of_more_turns_than_the_context_is_refused_unrendered(worker):
    assert "MAX_MODEL_LEN" in (await worker.refusal({"messages": FRANCE * 3000})).message
    assert not worker.engine.calls


async def test_input_just_inside_the_limits_runs(worker):
    job = {"prompt": ["a"] * 2048, "n": 2, "max_tokens": 1, "metadata": nested(99)}
    assert len(joined(await worker.run(job | {"stop": list(map(str, range(64)))}))) == 4096
