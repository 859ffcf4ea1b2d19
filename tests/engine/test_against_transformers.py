"""The numbers, against a second implementation of the same model."""

import pytest

from podllm.vllm_releases import installed_version
from tests.support.jobs import COUNT, FRANCE, joined, route, run, texts
from tests.support.models import SMOL

pytestmark = pytest.mark.engine

GREEDY_TOKENS = 7


@pytest.fixture(scope="module")
def reference():
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(1)  # More would spin, waiting for the cores that the engines have.
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    return model.requires_grad_(False)


def prompt_ids(server, job):
    (choice,) = joined(run(server, job | {"max_tokens": 0, "prompt_logprobs": 0}))
    return choice["prompt_token_ids"]


def logprobs_of(reference, token_ids):
    """For each token but the first: its logprob, and the likeliest tokens in its place."""
    import torch

    table = reference(torch.tensor([token_ids])).logits[0, :-1].log_softmax(-1)
    chosen = [row[token].item() for row, token in zip(table, token_ids[1:], strict=True)]
    return chosen, table.topk(3).indices.tolist()


@pytest.fixture(scope="module")
def greedy(reference):
    """The text of the first tokens that follow a prompt or a conversation."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(SMOL)

    def continuation(prompt):
        if not isinstance(prompt, str):
            prompt = tokenizer.apply_chat_template(
                prompt, tokenize=False, add_generation_prompt=True
            )
        start = tokenizer(prompt, return_tensors="pt")
        (row,) = reference.generate(**start, do_sample=False, max_new_tokens=GREEDY_TOKENS)
        return tokenizer.decode(row[start.input_ids.shape[1] :])

    return continuation


@pytest.mark.parametrize("stream", [False, True])
def test_greedy_answers_agree(smol_server, greedy, stream):
    options = {"temperature": 0, "stream": stream}
    short = options | {"max_tokens": GREEDY_TOKENS}

    def text(path, whole, piece, **body):
        answer = route(smol_server, path, **body)
        return "".join(piece(event) or "" for event in answer) if stream else whole(answer)

    def completion(body):
        return body["choices"][0]["text"]

    assert [greedy(COUNT)] * 2 == [
        *texts(run(smol_server, {"prompt": COUNT, **short})),
        text("/v1/completions", completion, completion, prompt=COUNT, **short),
    ]
    assert [greedy(FRANCE)] * 4 == [
        *texts(run(smol_server, {"messages": FRANCE, **short})),
        text(
            "/v1/chat/completions",
            lambda body: body["choices"][0]["message"]["content"],
            lambda event: event["choices"][0]["delta"].get("content"),
            messages=FRANCE,
            **short,
        ),
        text(
            "/v1/responses",
            lambda body: body["output"][0]["content"][0]["text"],
            lambda event: event["type"].endswith("output_text.delta") and event["delta"],
            input=FRANCE,
            max_output_tokens=GREEDY_TOKENS,
            **options,
        ),
        text(
            "/v1/messages",
            lambda body: body["content"][0]["text"],
            lambda event: event["type"] == "content_block_delta" and event["delta"]["text"],
            messages=FRANCE,
            **short,
        ),
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_logprobs_agree(smol_server, reference, stream):
    job = {"prompt": "Once upon a time", "max_tokens": 8, "seed": 3, "ignore_eos": True}
    (choice,) = joined(
        run(smol_server, job | {"logprobs": 3, "prompt_logprobs": 0, "stream": stream})
    )
    chosen, likeliest = logprobs_of(reference, choice["prompt_token_ids"] + choice["token_ids"])
    assert choice["prompt_logprobs"][1:] + choice["logprobs"] == pytest.approx(chosen, abs=0.01)
    assert [[e["token_id"] for e in top] for top in choice["top_logprobs"]] == likeliest[-8:]


def test_best_of_returns_the_likeliest_of_the_samples(smol_server, reference):
    job = {"prompt": "Once upon a time", "max_tokens": 5, "seed": 7, "return_token_ids": True}
    start = prompt_ids(smol_server, {"prompt": job["prompt"]})
    samples = [choice["token_ids"] for choice in joined(run(smol_server, job | {"n": 6}))]
    ranked = sorted(samples, key=lambda ids: -sum(logprobs_of(reference, start + ids)[0]))
    best = joined(run(smol_server, job | {"n": 2, "best_of": 6}))
    assert [choice["token_ids"] for choice in best] == ranked[:2] != samples[:2]


@pytest.mark.skipif(installed_version() == "0.32.0", reason="its score counts the prompt too")
@pytest.mark.parametrize("length_penalty", [0.0, 2.0])
def test_a_route_finds_the_best_beam_of_a_native_job(smol_server, length_penalty):
    job = {"messages": FRANCE, "use_beam_search": True, "n": 2, "max_tokens": 10}
    job["length_penalty"] = length_penalty
    best = route(smol_server, "/v1/chat/completions", **job)["choices"][0]
    assert best["message"]["content"] == texts(run(smol_server, job))[0]


@pytest.mark.parametrize(
    ("prompt", "options"),
    [
        ({"prompt": COUNT}, {"max_new_tokens": 5}),
        ({"messages": FRANCE}, {"max_new_tokens": 14, "length_penalty": 0.0}),
        ({"messages": FRANCE}, {"max_new_tokens": 14, "length_penalty": 2.0}),
        ({"messages": FRANCE}, {"max_new_tokens": 14, "early_stopping": True}),
    ],
)
def test_beam_search_agrees(smol_server, reference, prompt, options):
    import torch

    start = prompt_ids(smol_server, prompt)
    options = options | {"num_return_sequences": 2, "do_sample": False}
    rows = reference.generate(torch.tensor([start]), num_beams=3, **options)[
        :, len(start) :
    ].tolist()
    end = reference.generation_config.eos_token_id
    expected = [row[: row.index(end) + 1] if end in row else row for row in rows]

    job = prompt | options | {"use_beam_search": True, "best_of": 3, "logprobs": 0, "stream": True}
    (chunk,) = run(smol_server, job)
    assert [choice["token_ids"] for choice in chunk["choices"]] == expected
    best = chunk["choices"][0]
    assert best["finish_reason"] == ("stop" if end in expected[0] else "length")
    assert best["text"].startswith((" 4, 5", "The capital of France is Paris"))
