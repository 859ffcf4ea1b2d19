import pytest

from podllm import InvalidRequest
from podllm.jobs import sse
from podllm.jobs.service import Delivery
from tests.support.fake_engine import counted
from tests.support.jobs import FRANCE, events

STREAM = {"route": "/v1/completions", "body": {"prompt": "a", "max_tokens": 20, "stream": True}}


async def test_a_missing_route_means_chat_and_a_missing_model_the_served_one(worker):
    job = {"openai_input": {"messages": FRANCE, "max_tokens": 2}}
    (body,) = await worker.run(job)
    assert (body["object"], body["model"]) == ("chat.completion", "fake")
    assert worker.reply(job).delivery is Delivery.RESULT_ONLY


async def test_a_stream_is_whole_sse_events_in_growing_chunks(make_worker):
    chunks = await make_worker(stream_flush_ms=0).run(STREAM)
    events = [sse.parse_all(chunk) for chunk in chunks]
    words = [[len(event["choices"][0]["text"].split()) for event in chunk] for chunk in events]
    assert words == [[1], [3], [9], [6, 1]]
    assert all(chunk.endswith("\n\n") for chunk in chunks)
    assert chunks[-1].endswith(sse.DONE)


async def test_raw_output_off_gives_lists_of_parsed_events(make_worker):
    worker = make_worker(raw_openai_output=False)
    chunks = await worker.run(STREAM)
    assert "".join(e["choices"][0]["text"] for chunk in chunks for e in chunk) == counted(20)
    error = InvalidRequest("No.")
    assert worker.reply(STREAM).error_chunk(error) == [error.body()]


def test_a_streams_error_is_an_event_of_its_own_kind(worker):
    error = InvalidRequest("No.")
    assert sse.parse(worker.reply(STREAM).error_chunk(error)) == error.body()
    anthropic = worker.reply({"route": "/v1/messages", "body": {"stream": True}})
    assert anthropic.error_chunk(error).startswith("event: error\n")


async def test_old_schema_fields_are_translated_and_unknown_ones_logged(worker, caplog):
    body = {"prompt": "a", "guided_choice": ["x"], "colour": "red"}
    await worker.run({"route": "/v1/completions", "body": body})
    assert worker.engine.asked == [
        {"prompt": "a", "colour": "red", "model": "fake", "structured_outputs": {"choice": ["x"]}}
    ]
    assert "colour" in caplog.text


@pytest.mark.parametrize(
    ("job", "word"),
    [
        ({"route": "/invocations", "body": {}}, "not offered"),
        ({"route": "/v1/load_lora_adapter", "body": {}}, "not offered"),
        ({"route": "/v1/completions/../../invocations"}, "not offered"),
        ({"route": "//invocations/"}, "not offered: its body would pass by the limits"),
        ({"openai_route": ["/v1/models"]}, "not offered"),
        ({"openai_route": "/v1/embeddings"}, "cannot be served by the model fake"),
        ({"openai_input": {"messages": FRANCE}, "stream": True}, "stream belongs in openai_input"),
        (
            {"openai_input": {"messages": FRANCE, "use_beam_search": True, "stop": "a"}},
            "stop cannot",
        ),
        (
            {"openai_input": {"messages": FRANCE, "use_beam_search": True, "early_stopping": True}},
            "early_stopping is not offered by /v1/chat/completions",
        ),
        ({"route": "/v1/models", "method": "DELETE"}, "method must be GET"),
        ({"route": "/v1/completions", "body": "Hi"}, "body must be an object"),
        ({"route": "/v1/completions", "openai_route": "/v1/models"}, "two values"),
        ({"openai_input": {"messages": FRANCE, "max_tokens": True}}, "max_tokens"),
        ({"openai_input": {"messages": FRANCE, "structured_outputs": [1]}}, "must be an object"),
        ({"openai_input": {"messages": FRANCE, "user": 2**64}}, "64 bits"),
        (
            {"openai_input": {"guided_regex": "a", "response_format": {"type": "json_object"}}},
            "guided_regex and response_format",
        ),
    ],
)
async def test_a_bad_call_never_reaches_the_app(worker, job, word):
    assert word in (await worker.refusal(job)).message
    assert not worker.engine.asked


async def test_allowed_routes_narrows_the_offer_but_not_native_jobs(make_worker):
    worker = make_worker(allowed_routes=("/v1/models",))
    assert "ALLOWED_ROUTES" in (await worker.refusal(STREAM)).message
    assert await worker.run({"openai_route": "/v1/models"})
    assert await worker.run({"prompt": "a", "max_tokens": 1})


async def test_openai_format_applies_the_tables_casts_names_and_default_length(make_worker):
    worker = make_worker(output_format="openai", default_max_tokens=7)
    parameters = {"random_seed": "3", "logprobs": 2, "echo": True, "early_stopping": False}
    job = {"prompt": "Hi", "apply_chat_template": True, "sampling_params": parameters}
    (body,) = await worker.run(job | {"tools": [{"type": "function"}]})
    assert body["object"] == "chat.completion"
    assert worker.engine.asked == [
        {
            "messages": [{"role": "user", "content": "Hi"}],
            "tools": [{"type": "function"}],
            "seed": 3,
            "logprobs": True,
            "top_logprobs": 2,
            "echo": True,
            "max_tokens": 7,
            "model": "fake",
        }
    ]
    assert worker.reply(job).delivery is Delivery.WHOLE


async def test_a_job_overrides_the_output_format_either_way(make_worker):
    job = {"prompt": "a", "max_tokens": 2, "stream": True}
    native = await make_worker(output_format="openai").run(job | {"use_openai_format": False})
    assert native[0]["seq"] == 0
    streamed = events(await make_worker().run(job | {"use_openai_format": "true"}))
    assert streamed[0]["object"] == "text_completion"


@pytest.mark.parametrize(
    ("job", "param"),
    [
        ({"prompt": "a", "detokenize": False}, "detokenize"),
        ({"prompt": "a", "sampling_params": {"ecko": True}}, "ecko"),
        ({"messages": [FRANCE, FRANCE]}, "messages"),
    ],
)
async def test_openai_format_refuses_what_the_route_would_drop(worker, job, param):
    assert (await worker.refusal(job | {"use_openai_format": True})).param == param
