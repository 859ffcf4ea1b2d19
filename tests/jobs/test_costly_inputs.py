"""Inputs within MAX_INPUT_BYTES that would stall other jobs are refused before the cost is paid."""

import gc
import json
from dataclasses import replace

import msgspec
import pytest

from podllm import InvalidRequest
from podllm.jobs.request import Request
from podllm.jobs.service import Delivery
from podllm.system.strict_json import has_more_values
from podllm.worker.taken_jobs import read_jobs
from tests.support.fake_engine import FACTS

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
TURN, PART = {"role": "user", "content": ""}, {"type": "text", "text": "a"}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
LONG, VALUES = "a" * 600_000, "chat_template_kwargs"
CUT = {"truncate_prompt_tokens": 100}
ROUTES = {
    "/tokenize": frozenset({"prompt", "messages"}),
    "/detokenize": frozenset({"tokens"}),
    "/v1/embeddings": frozenset({"input", *CUT}),
    "/v1/responses": frozenset({"input", "instructions", "truncation"}),
}


def route(path, **body):
    return {"openai_route": path, "openai_input": body}


def calling(arguments):
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return [TURN, {"role": "assistant", "tool_calls": [call]}, TURN]


COSTLY = {
    "profile": (route(CHAT, messages=[TURN], chat_template_kwargs={"profile": LONG}), VALUES),
    "media's key": (route(CHAT, messages=[TURN], chat_template_kwargs={"image_url": LONG}), VALUES),
    "long key": (route(CHAT, messages=[TURN], chat_template_kwargs={LONG: 1}), VALUES),
    "arguments": ({"messages": calling({"content": [{"image_url": LONG}]})}, "messages"),
    "images": ({"messages": [TURN | {"content": [IMAGE] * 501}]}, "messages"),
    "chat images": (route(CHAT, messages=[TURN | {"content": [IMAGE]}] * 501), "messages"),
    "embed images": (route("/v1/embeddings", input=[[TURN | {"content": [IMAGE]}]] * 501), "input"),
    "metadata": ({"prompt": "a", "metadata": [[]] * 600_000}, "input"),
    "keys": ({"prompt": "a", "metadata": dict.fromkeys(map(str, range(300_000)))}, "input"),
    "turns": ({"messages": [TURN] * 10_001, **CUT}, "messages"),
    "chat turns": (route(CHAT, messages=[TURN] * 10_001, **CUT), "messages"),
    "chat parts": (route(CHAT, messages=[TURN | {"content": [PART] * 10_000}], **CUT), "messages"),
    "responses": (route("/v1/responses", input=[TURN] * 3001, truncation="auto"), "input"),
    "instructions": (route("/v1/responses", input="a", instructions="a" * 600_000), "instructions"),
    "tokenize": (route("/tokenize", prompt="a" * 500_001), "prompt"),
    "tokenize bytes": (route("/tokenize", prompt="語" * 200_000), "prompt"),
    "tokenize chat": (route("/tokenize", messages=[TURN | {"content": "a" * 600_000}]), "messages"),
    "embed": (route("/v1/embeddings", input=["a", "a" * 500_001], **CUT), "input"),
    "detokenize": (route("/detokenize", tokens=[1] * 200_001), "tokens"),
    "stop": ({"prompt": "a", "n": 200, "stop": ["a" * 30_000] * 3}, "stop"),
    "route stop": (route(TEXT, prompt="a", n=200, stop=["a" * 30_000] * 3), "stop"),
    "extra_args": ({"prompt": "a", "extra_args": {"a": "a" * 70_000}}, "extra_args"),
}


@pytest.mark.parametrize("kind", COSTLY)
async def test_a_costly_input_never_reaches_the_engine(worker, kind):
    worker.engine.model = replace(FACTS, routes=FACTS.routes | ROUTES)
    job, param = COSTLY[kind]
    assert (await worker.refusal(job)).param == param
    assert not worker.engine.asked
    assert not worker.engine.calls


async def test_media_and_a_text_full_of_punctuation_count_toward_no_such_limit(worker):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 900_000}}
    assert await worker.run(route("/v1/models") | {"metadata": '",[{:\\' * 400_000})
    assert await worker.run(route(CHAT, messages=[TURN | {"content": [image]}]))


async def test_prompt_logprobs_that_could_not_be_delivered_are_never_computed(make_worker):
    worker = make_worker(max_result_bytes=500_000)
    error = await worker.refusal({"prompt": "a " * 1000, "prompt_logprobs": 20})
    assert (error.param, worker.engine.asked) == ("prompt_logprobs", [])


@pytest.mark.parametrize(
    ("value", "more"),
    [([0] * 100, False), ([0] * 101, True), (["a"] * 101, True), (['\\",' * 999], False)],
    ids=range(4),
)
def test_values_are_counted_outside_of_strings(value, more):
    assert has_more_values(json.dumps(value).encode(), 100) is more


async def test_a_job_of_many_values_is_measured_before_it_is_parsed(worker):
    body = {"prompt": "a", "max_tokens": 2, "stream": True}
    inputs = [body, route(TEXT, **body) | {"metadata": [[]] * 30_000}, body | {"x": [[]] * 600_000}]
    answer = json.dumps([{"id": n, "input": one} for n, one in enumerate(inputs)]).encode()
    small, large, huge = await read_jobs(answer)
    assert small["input"] == body
    assert isinstance(large["input"], msgspec.Raw)
    assert isinstance(huge["input"], msgspec.Raw)

    assert "data: [DONE]" in [chunk async for chunk in worker.service.reply(large).chunks][-1]
    reply = worker.service.reply(huge)
    assert reply.delivery is Delivery.STREAM
    with pytest.raises(InvalidRequest, match="more than 1,000,000 JSON values"):
        await anext(reply.chunks)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("is_native", [False, True])
async def test_an_ended_job_is_freed_without_a_collection(worker, is_native, stream):
    def requests():
        return {id(one) for one in gc.get_objects() if issubclass(type(one), Request)}

    worker.engine.model = replace(FACTS, steps_may_merge=True)
    body = {"messages": [TURN | {"content": "Hi"}], "stream": stream}
    gc.disable()  # A worker seldom collects.
    try:
        before = requests()
        assert await worker.run(body if is_native else route(CHAT, **body))
        assert requests() <= before
    finally:
        gc.enable()
