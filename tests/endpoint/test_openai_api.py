import asyncio
import base64
import json

import aiohttp
import pytest

from podllm.errors import InvalidRequest, ServerError

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
DONE = "data: [DONE]\n\n"


def sse(event, name=None):
    data = f"data: {json.dumps(event, separators=(',', ':'))}\n\n"
    return f"event: {name}\n{data}" if name else data


async def begin(rig, path, method="POST", **options):
    """Return the client's pending response and the job that the worker got."""
    options = options or {"json": {"stream": True}}
    pending = asyncio.ensure_future(rig.http.request(method, path, **options))
    return pending, await rig.worker.take()


@pytest.mark.parametrize(
    ("path", "route"),
    [
        (CHAT, CHAT),
        (f"/openai{CHAT}", CHAT),
        (f"/v2/abc/openai{CHAT}", CHAT),
        (f"{MESSAGES}?beta=true", MESSAGES),
        ("/tokenize", "/tokenize"),
        ("/v2/abc/openai/classify", "/classify"),
    ],
)
async def test_a_request_becomes_a_job_and_its_output_the_body(rig, path, route):
    pending, job = await begin(rig, path, json={"prompt": "é"})
    assert job["input"] == {"openai_route": route, "openai_input": {"prompt": "é"}}
    await rig.worker.finish(job, [{"id": "answer"}])
    assert await (await pending).json() == {"id": "answer"}
    await rig.get(f"/status/{job['id']}", status=404)


async def test_a_get_has_no_input_and_a_text_body_is_not_quoted(rig):
    pending, job = await begin(rig, "/openai/metrics", "GET", data=None)
    assert job["input"] == {"openai_route": "/metrics"}
    await rig.worker.finish(job, ['a{b="c"} 1\n'])
    response = await pending
    assert (response.content_type, await response.text()) == ("text/plain", 'a{b="c"} 1\n')


async def test_an_uploaded_file_becomes_base64(rig):
    audio = bytes(range(256))
    form = aiohttp.FormData({"language": "en", "stream": "false", "granularities[]": "word"})
    form.add_field("file", audio, filename="clip.wav")
    pending, job = await begin(rig, "/v1/audio/transcriptions", data=form)
    assert job["input"]["openai_input"] == {
        "language": "en",
        "stream": False,
        "granularities": ["word"],
        "file": base64.b64encode(audio).decode(),
    }
    await rig.worker.finish(job, [{"text": "Hello"}])
    assert await (await pending).json() == {"text": "Hello"}


@pytest.mark.parametrize("content_type", ["multipart/form-data", "multipart/form-data; boundary=x"])
async def test_a_broken_form_is_refused(rig, content_type):
    headers = {"Content-Type": content_type}
    refusal = await rig.post("/v1/audio/transcriptions", data=b"x", headers=headers, status=400)
    assert "form" in refusal["error"]["message"]


async def test_events_reach_the_client_before_the_job_ends(rig):
    pending, job = await begin(rig, CHAT)
    await rig.worker.send(job, sse({"n": 1}))
    response = await pending
    assert response.content_type == "text/event-stream"
    assert (await response.content.readuntil(b"\n\n")).decode() == sse({"n": 1})

    await rig.worker.send(job, sse({"n": 2}) + DONE)
    await rig.worker.finish(job, ["The result repeats the stream."])
    assert (await response.content.read()).decode() == sse({"n": 2}) + DONE


@pytest.mark.parametrize(
    ("route", "expected"),
    [
        (CHAT, sse({"type": "a"}) + sse({"type": "b"}) + DONE),
        (MESSAGES, sse({"type": "a"}, "a") + sse({"type": "b"}, "b")),
        (RESPONSES, sse({"type": "a"}, "a") + sse({"type": "b"}, "b")),
    ],
)
async def test_parsed_events_become_sse_again(rig, route, expected):
    pending, job = await begin(rig, route)
    await rig.worker.send(job, [{"type": "a"}, {"type": "b"}])
    await rig.worker.finish(job, [])
    assert await (await pending).text() == expected


async def test_a_stream_with_no_events_is_still_a_stream(rig):
    pending, job = await begin(rig, CHAT)
    await rig.worker.finish(job, [])
    assert await (await pending).text() == DONE


ERROR = InvalidRequest("There is no such model.", "model", 404)


@pytest.mark.parametrize("chunks", [[], [sse(ERROR.body())], [[ERROR.body()]]])
async def test_an_error_before_the_first_event_has_its_own_status(rig, chunks):
    pending, job = await begin(rig, CHAT)
    await rig.worker.send(job, *chunks)
    await rig.worker.fail(job, ERROR)
    response = await pending
    assert (response.status, await response.json()) == (404, ERROR.body())


@pytest.mark.parametrize("raw", [True, False])
async def test_an_anthropic_error_has_anthropics_form(rig, raw):
    event = {"type": "error", **ERROR.body()}
    pending, job = await begin(rig, MESSAGES)
    await rig.worker.send(job, sse(event, "error") if raw else [event])
    await rig.worker.fail(job, ERROR)
    response = await pending
    assert (response.status, await response.json()) == (404, event)


async def test_a_later_error_ends_the_stream_once(rig):
    error = ServerError("The engine died.")
    pending, job = await begin(rig, CHAT)
    await rig.worker.send(job, sse({"n": 1}), sse(error.body()))
    await rig.worker.fail(job, error)
    assert await (await pending).text() == sse({"n": 1}) + sse(error.body())


@pytest.mark.parametrize(("route", "opening"), [(CHAT, "data: "), (MESSAGES, "event: error\n")])
async def test_a_stream_that_is_cut_from_outside_ends_with_an_error(rig, route, opening):
    pending, job = await begin(rig, route)
    await rig.worker.send(job, sse({"n": 1}))
    response = await pending
    await rig.post(f"/cancel/{job['id']}")
    ending = (await response.text()).removeprefix(sse({"n": 1}))
    assert ending.startswith(opening)
    assert "cancelled" in json.loads(ending.partition("data: ")[2])["error"]["message"]


async def test_a_client_that_leaves_before_the_answer_cancels_its_job(rig):
    pending, job = await begin(rig, CHAT, json={})
    pending.cancel()
    assert await rig.worker.jobs_to_stop() == [job["id"]]


async def test_a_client_that_leaves_a_stream_cancels_its_job(rig):
    pending, job = await begin(rig, CHAT)
    await rig.worker.send(job, sse({"n": 1}))
    (await pending).close()
    assert await rig.worker.jobs_to_stop() == [job["id"]]


async def test_a_client_that_does_not_read_holds_up_neither_the_worker_nor_others(rig):
    chunks = [sse({"text": str(number) * 900_000}) for number in range(10)] * 3
    slow, slow_job = await begin(rig, CHAT)
    await rig.worker.send(slow_job, *chunks)  # Far more than the sockets' buffers hold.
    await rig.worker.finish(slow_job, [])

    other, job = await begin(rig, CHAT, json={})
    await rig.worker.finish(job, [{"id": "other"}])
    assert await (await other).json() == {"id": "other"}
    assert await (await slow).text() == "".join(chunks) + DONE
