import pytest

from podllm import InvalidRequest
from podllm.jobs import sse
from tests.support.jobs import COUNT, FRANCE, events, route, run, texts
from tests.support.models import SMOL

pytestmark = pytest.mark.engine

SHORT = {"temperature": 0, "max_tokens": 12}


@pytest.mark.parametrize("extra", [{}, {"logprobs": 1}])
def test_a_completion_stream_joins_to_the_native_answer(smol_server, extra):
    body = {"prompt": COUNT, "stream": True, "stream_options": {"include_usage": True}}
    chunks = run(smol_server, {"route": "/v1/completions", "body": body | SHORT | extra})
    *parts, totals = events(chunks)
    text = "".join(part["choices"][0]["text"] for part in parts)
    assert [text] == texts(run(smol_server, {"prompt": COUNT, **SHORT}))
    assert totals["usage"]["completion_tokens"] == 12
    assert chunks[-1].endswith(sse.DONE)


def test_a_chunks_steps_become_one_event(smol_server):
    body = {"prompt": COUNT, "stream": True, "return_token_ids": True, **SHORT}
    job = {"route": "/v1/completions", "body": body, "min_batch_size": 12}
    (event,) = events(run(smol_server, job))
    assert len(event["choices"][0]["token_ids"]) == 12


def test_chat_is_the_same_whole_streamed_native_and_in_openai_format(smol_server):
    (native,) = texts(run(smol_server, {"messages": FRANCE, **SHORT}))
    whole = route(smol_server, "/v1/chat/completions", messages=FRANCE, **SHORT)
    parts = route(smol_server, "/v1/chat/completions", messages=FRANCE, stream=True, **SHORT)
    job = {
        "messages": FRANCE,
        "max_new_tokens": "12",
        "do_sample": False,
        "use_openai_format": True,
    }
    (converted,) = run(smol_server, job)
    assert "Paris" in native
    assert whole["choices"][0]["message"]["content"] == native
    assert converted["choices"][0]["message"]["content"] == native
    assert "".join(part["choices"][0]["delta"].get("content", "") for part in parts) == native


def test_responses(smol_server):
    body = {"input": FRANCE, "temperature": 0, "max_output_tokens": 12}
    assert "Paris" in route(smol_server, "/v1/responses", **body)["output"][0]["content"][0]["text"]
    parts = route(smol_server, "/v1/responses", stream=True, **body)
    assert "Paris" in "".join(p["delta"] for p in parts if p["type"].endswith("output_text.delta"))


def test_anthropic_messages(smol_server):
    body = {"messages": FRANCE, **SHORT}
    assert "Paris" in route(smol_server, "/v1/messages", **body)["content"][0]["text"]
    parts = route(smol_server, "/v1/messages", stream=True, **body)
    assert "Paris" in "".join(
        p["delta"]["text"] for p in parts if p["type"] == "content_block_delta"
    )
    assert parts[-1]["type"] == "message_stop"


def test_tokens_go_there_and_back(smol_server):
    tokens = route(smol_server, "/tokenize", prompt=COUNT)["tokens"]
    assert route(smol_server, "/detokenize", tokens=tokens)["prompt"] == COUNT


def test_routes_that_take_no_body(smol_server):
    assert [model["id"] for model in route(smol_server, "/v1/models")["data"]] == [SMOL]
    assert route(smol_server, "/version")["version"]
    assert route(smol_server, "/health") == ""
    assert "vllm:generation_tokens_total" in route(smol_server, "/metrics")


def test_the_routes_have_our_limits_and_not_vllms_lower_ones(smol_server):
    stops = [*map(chr, range(65, 65 + 63)), "6"]
    body = route(smol_server, "/v1/completions", prompt=COUNT, stop=stops, **SHORT)
    assert body["choices"][0]["text"] == " 4, 5, "


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body", "word"),
    [
        ("/v1/embeddings", {"input": "a"}, "cannot be served"),
        ("/v1/audio/transcriptions", {"file": "AAAA"}, "cannot be served"),
        ("/v1/responses", {"input": "a", "previous_response_id": "resp_1"}, "previous_response_id"),
        ("/v1/responses", {"input": "a", "background": True}, "background"),
        ("/v1/completions", {"prompt": "a", "model": "gpt-4"}, "gpt-4"),
        ("/v1/completions", {"prompt": "a", "max_tokens": 10.5}, "max_tokens"),
        ("/v1/completions", {"prompt": "a", "guided_regex": "("}, "regex"),
        ("/v1/completions", {"prompt": "a", "bad_words": ["a b " * 400]}, "bad_words"),
        ("/v1/chat/completions", {}, "messages"),
        ("/v1/messages", {"messages": FRANCE}, "max_tokens"),
        ("/v1/messages", {"messages": FRANCE, "max_tokens": 5, "model": "other"}, "other"),
    ],
)
def test_a_routes_refusal_is_the_jobs_error(smol_server, path, body, word, stream):
    with pytest.raises(InvalidRequest, match=f"(?i){word}"):
        route(smol_server, path, stream=stream, **body)


@pytest.mark.parametrize(
    ("path", "body", "read"),
    [
        ("/v1/completions", {"prompt": COUNT, "logprobs": 2}, lambda given: given["tokens"]),
        (
            "/v1/chat/completions",
            {"messages": FRANCE, "logprobs": True, "top_logprobs": 2},
            lambda given: [entry["token"] for entry in given["content"]],
        ),
    ],
)
def test_choices_dumped_in_a_thread_continue_a_short_answers(smol_server, path, body, read):
    body = body | {"n": 4, "seed": 1, "temperature": 1.5, "ignore_eos": True}
    short, long = (route(smol_server, path, **body, max_tokens=n) for n in (5, 26))
    assert (list(long), long["usage"]["completion_tokens"]) == (list(short), 104)
    for start, whole in zip(short["choices"], long["choices"], strict=True):
        tokens = read(whole["logprobs"])
        assert (len(tokens), tokens[:5], list(whole)) == (26, read(start["logprobs"]), list(start))


def test_a_response_laid_out_in_a_thread_continues_a_short_one(smol_server):
    def read(answer):
        return [entry["token"] for entry in answer["output"][0]["content"][0]["logprobs"]]

    body = {"input": FRANCE, "include": ["message.output_text.logprobs"], "top_logprobs": 2}
    body |= {"temperature": 0, "ignore_eos": True}
    short, long = (
        route(smol_server, "/v1/responses", **body, max_output_tokens=n) for n in (5, 101)
    )
    assert (len(read(long)), read(long)[:5], list(long)) == (101, read(short), list(short))


def test_a_tokens_rank_is_its_place_among_the_likeliest(smol_server):
    body = {"prompt": COUNT, "max_tokens": 1}
    counted, listed = (
        route(smol_server, "/v1/completions", prompt_logprobs=n, **body)["choices"][0]
        for n in (0, 20)
    )
    pairs = zip(counted["prompt_logprobs"][1:], listed["prompt_logprobs"][1:], strict=True)
    ranks = [(one[token]["rank"], top[token]["rank"]) for one, top in pairs for token in one]
    assert all(own == place for own, place in ranks)
    assert any(1 < place <= 20 for _, place in ranks)


def test_a_long_prompts_logprobs_begin_as_a_short_ones(smol_server):
    body = {"prompt_logprobs": 0, "max_tokens": 1}
    short, long = (
        route(smol_server, "/v1/completions", prompt=[*range(1000, end)], **body)["choices"][0]
        for end in (1002, 1102)
    )
    (entry,) = short["prompt_logprobs"][1].values()
    entry["logprob"] = pytest.approx(entry["logprob"], abs=0.01)
    assert (list(long), long["prompt_logprobs"][:2]) == (list(short), [None, {"1001": entry}])
