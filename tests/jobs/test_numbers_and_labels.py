import pytest

from podllm.jobs import sse
from tests.support.jobs import events

STREAM = {"openai_route": "/v1/completions", "openai_input": {"prompt": "a", "stream": True}}
STREAM |= {"max_batch_size": 4}


async def passing(job, call_next):
    async for chunk in call_next(job):
        yield chunk


@pytest.mark.parametrize("options", [{}, {"wrap": passing}, {"raw_openai_output": False}])
async def test_chunks_are_numbered_only_when_asked(make_worker, options):
    worker = make_worker(**options)
    plain, numbered = await worker.run(STREAM), await worker.run(STREAM | {"number_chunks": True})
    assert [sse.split_number(chunk)[0] for chunk in numbered] == list(range(len(numbered)))
    assert len(numbered) > 1
    assert events(numbered) == events(plain)
    assert "id: " not in str(plain)


async def test_number_chunks_is_a_flag(worker):
    assert (await worker.refusal(STREAM | {"number_chunks": "some"})).param == "number_chunks"


@pytest.mark.parametrize(
    ("job_input", "route", "model"),
    [
        ({"prompt": "a"}, "native", "fake"),
        ({"prompt": "a", "model": "adapter"}, "native", "adapter"),
        ({"route": "/v1//completions", "body": {"prompt": "a"}}, "/v1/completions", "fake"),
        ({"openai_input": {"model": "m" * 999}}, "/v1/chat/completions", "m" * 200),
    ],
)
async def test_a_reply_names_its_route_and_model_before_any_wrap_runs(
    make_worker, job_input, route, model
):
    async def answering(job, call_next):
        yield {}

    reply = make_worker(answering).reply(job_input)
    assert [chunk async for chunk in reply.chunks] == [{}]
    assert reply.labels == {"route": route, "model": model}
