import sys

import pytest

from podllm import InvalidRequest, ServerError
from podllm.jobs import sse
from tests.support.jobs import FRANCE, events

NATIVE = {"prompt": "stall", "stream": True}
OPENAI = {"openai_route": "/v1/completions", "openai_input": NATIVE}


@pytest.mark.parametrize("job", [NATIVE, OPENAI])
async def test_returning_early_stops_the_generation(make_worker, job):
    async def first_only(job, call_next):
        async for chunk in call_next(job):
            yield chunk
            return

    worker = make_worker(first_only)
    assert await worker.run(job)
    assert worker.engine.running == 0


@pytest.mark.parametrize("job", [NATIVE, OPENAI])
async def test_raising_stops_the_generation(make_worker, job):
    async def censor(job, call_next):
        async for _ in call_next(job):
            raise InvalidRequest("Censored.")
        yield

    worker = make_worker(censor)
    assert (await worker.refusal(job)).message == "Censored."
    assert worker.engine.running == 0


async def test_sse_events_reach_it_parsed_and_leave_as_sse(make_worker):
    async def shout(job, call_next):
        async for event in call_next(job):
            event["choices"][0]["delta"]["content"] += "!"
            yield event

    body = {"messages": FRANCE, "max_tokens": 2, "stream": True}
    chunks = await make_worker(shout).run({"openai_input": body})
    assert [e["choices"][0]["delta"]["content"] for e in events(chunks)] == [" 0!", " 1!"]
    assert chunks[-1].endswith(sse.DONE)


async def test_seq_still_counts_from_zero_when_it_drops_a_chunk(make_worker):
    async def drop_first(job, call_next):
        async for chunk in call_next(job):
            if chunk["seq"]:
                yield chunk

    chunks = await make_worker(drop_first).run({"prompt": "a", "max_tokens": 9, "stream": True})
    assert [chunk["seq"] for chunk in chunks] == [0, 1]


async def test_a_bug_in_it_is_logged_and_its_details_kept_from_the_caller(make_worker, caplog):
    async def buggy(job, call_next):
        yield job["hunter2"]

    with pytest.raises(ServerError, match="KeyError") as caught:
        await make_worker(buggy).run({"prompt": "a"})
    assert "hunter2" not in caught.value.text()
    assert "hunter2" in caplog.text


async def test_each_answer_that_it_asks_for_has_its_own_usage(make_worker):
    async def check_first(job, call_next):
        async for _ in call_next({"input": {"prompt": "Is it safe?", "max_tokens": 5}}):
            pass
        async for chunk in call_next(job):
            yield chunk

    reply = make_worker(check_first).reply({"prompt": "a", "max_tokens": 1})
    assert [chunk["usage"] async for chunk in reply.chunks] == [{"input": 1, "output": 1}]
    assert reply.usage == {"input": 4, "output": 6}


@pytest.mark.parametrize("job", [NATIVE, OPENAI])
async def test_sys_exit_in_it_fails_its_job_alone(make_worker, job):
    async def leaves(job, call_next):
        yield sys.exit(3)

    with pytest.raises(ServerError, match="SystemExit"):
        await make_worker(leaves).run(job)


async def test_an_event_with_no_json_form_is_named_as_such(make_worker):
    async def yields_a_set(job, call_next):
        yield {"a"}

    with pytest.raises(ServerError, match="no JSON form"):
        await make_worker(yields_a_set).run(OPENAI)
