"""The routes and fields that podllm adds to vLLM's, or mends."""

import anthropic
import openai
import pytest

from podllm import InvalidRequest
from podllm.jobs.routes import CHAT, COMPLETIONS, COUNT_TOKENS, MESSAGES, RESPONSES
from podllm.vllm_releases import installed_version
from tests.support.jobs import COUNT, FRANCE, call, route, run, texts
from tests.support.models import SMOL

pytestmark = pytest.mark.engine

CONTEXT = 2048
TOO_LONG = f"prompt is too long. This model's maximum context length is {CONTEXT} tokens"


def asking(path, text):
    if path in (COMPLETIONS, RESPONSES):
        return {"prompt" if path == COMPLETIONS else "input": text}
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 5}


def test_counted_tokens_are_those_of_the_answers_usage(smol_server):
    body = {"model": SMOL, "system": "Be brief.", "messages": FRANCE}
    with anthropic.Anthropic(base_url=smol_server.url, api_key="none") as client:
        counted = client.messages.count_tokens(**body).input_tokens
        usage = client.messages.create(**body, max_tokens=1).usage
    assert counted == usage.input_tokens + (usage.cache_read_input_tokens or 0)


def test_the_model_and_its_tokenizer_are_described(smol_server):
    with openai.OpenAI(base_url=f"{smol_server.url}/v1//", api_key="none") as client:
        assert client.models.retrieve(SMOL).max_model_len == CONTEXT
    assert call(smol_server, "/tokenizer_info")["eos_token"] == "<|im_end|>"


def test_best_of_keeps_the_likeliest_samples(smol_server):
    job = {"prompt": "The harbour was", "max_tokens": 6, "seed": 1, "temperature": 1, "n": 2}
    best = route(smol_server, COMPLETIONS, **job, best_of=8)["choices"]
    assert [one["text"] for one in best] == texts(run(smol_server, job | {"best_of": 8}))
    assert [(one["index"], one["logprobs"]) for one in best] == [(0, None), (1, None)]
    assert best != route(smol_server, COMPLETIONS, **job, best_of=2)["choices"]

    job = {"messages": FRANCE, "max_tokens": 4, "seed": 1, "temperature": 2, "best_of": 4}
    (body,) = run(smol_server, job | {"use_openai_format": True})
    assert [one["message"]["content"] for one in body["choices"]] == texts(run(smol_server, job))


def test_greedy_samples_are_repeated(smol_server):
    job = {"prompt": [COUNT, "A, B,"], "temperature": 0, "max_tokens": 3, "n": 2}
    native = texts(run(smol_server, job))
    (body,) = run(smol_server, job | {"use_openai_format": True})
    assert [one["text"] for one in body["choices"]] == native
    usage = {"include_usage": True}
    *parts, totals = route(smol_server, COMPLETIONS, **job, stream=True, stream_options=usage)
    streamed = [""] * 4
    for (choice,) in (part["choices"] for part in parts):
        streamed[choice["index"]] += choice["text"]
    assert streamed == native
    assert totals["usage"]["completion_tokens"] == body["usage"]["completion_tokens"] == 12


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (COMPLETIONS, {"max_tokens": 32000, "stop": " "}),
        (CHAT, {"max_tokens": None, "max_completion_tokens": 32000, "stop": " ", "n": None}),
        (RESPONSES, {"max_output_tokens": 32000, "stop": " ", "truncation": None}),
        (MESSAGES, {"max_tokens": 32000, "stop_sequences": [" "], "mm_payload": None}),
        (
            MESSAGES,
            {
                "max_tokens": 9000,
                "stop": " ",
                "thinking": {"type": "enabled", "budget_tokens": 8000},
            },
        ),
    ],
)
def test_a_length_past_the_context_is_lowered_and_null_is_unset(smol_server, path, fields):
    assert route(smol_server, path, **asking(path, COUNT) | fields, temperature=0)["usage"]


@pytest.mark.parametrize("path", [COMPLETIONS, CHAT, RESPONSES, MESSAGES, COUNT_TOKENS, "native"])
def test_a_prompt_that_is_too_long_says_so_in_the_words_that_clients_match(smol_server, path):
    frame = 0
    if path not in (COMPLETIONS, "native"):
        frame = route(smol_server, COUNT_TOKENS, **asking(CHAT, " a"))["input_tokens"] - 1
    # The first fills the context exactly, which leaves something to count but no room to answer.
    for tokens in (CONTEXT - frame + (path == COUNT_TOKENS), 3000, 100_000, 400_000):
        body = asking(COMPLETIONS if path == "native" else path, " a" * tokens)
        if path == COUNT_TOKENS and tokens <= 3000 and installed_version() != "0.32.0":
            # Later releases count past the context, as Anthropic's API does.
            assert route(smol_server, path, **body)["input_tokens"] == frame + tokens
            continue
        with pytest.raises(InvalidRequest, match=TOO_LONG):
            run(smol_server, body if path == "native" else {"route": path, "body": body})


def test_an_answer_can_be_sent_back_with_its_nulls(smol_server):
    (choice,) = route(smol_server, CHAT, messages=FRANCE, max_tokens=2)["choices"]
    message = openai.types.chat.ChatCompletionMessage(**choice["message"]).model_dump()
    assert route(smol_server, CHAT, messages=[*FRANCE, message, *FRANCE], max_tokens=1)["choices"]


def test_guided_decoding_binds_the_answer(smol_server):
    parameters = {"guided_decoding": {"choice": ["41"]}}
    assert texts(run(smol_server, {"prompt": "Age: ", "sampling_params": parameters})) == ["41"]
