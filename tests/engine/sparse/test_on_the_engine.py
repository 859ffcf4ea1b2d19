import random

import pytest

from tests.support.jobs import joined, route, run
from tests.support.models import make_fast_model
from tests.support.servers import serve

pytestmark = pytest.mark.engine

START = 512
SETTINGS = {
    "USE_MINFERENCE": "true",
    "MINFERENCE_MIN_TOKENS": START,
    "DTYPE": "float32",
    "MAX_NUM_BATCHED_TOKENS": 600,
    "MAX_NUM_SEQS": 8,
}
GREEDY = {"temperature": 0, "max_tokens": 12, "ignore_eos": True, "logprobs": 0}


def tokens(count, seed=0):
    return random.Random(seed).choices(range(100, 1000), k=count)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    # Under Triton's interpreter, a logprob takes time in proportion to the vocabulary.
    return make_fast_model(tmp_path_factory.mktemp("model"), heads=2, vocabulary=1024)


@pytest.fixture(scope="module")
def dense_logprobs(model):
    """Of `tokens(1500)`, from transformers."""
    import torch
    from transformers import AutoModelForCausalLM

    prompt = torch.tensor([tokens(1500)])
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(model, dtype="float32")(prompt).logits
    losses = torch.nn.functional.cross_entropy(logits[0, :-1], prompt[0, 1:], reduction="none")
    return (-losses).tolist()


def prompt_logprobs(server):
    (chunk,) = run(server, {"prompt": tokens(1500), "prompt_logprobs": 0, "max_tokens": 1})
    return chunk["choices"][0]["prompt_logprobs"][1:]


def test_full_density_equals_dense_attention(model, dense_logprobs):
    with serve(MODEL_NAME=model, MINFERENCE_DENSITY=1, **SETTINGS) as server:
        assert prompt_logprobs(server) == pytest.approx(dense_logprobs, abs=0.002)
        server.wait_for("Sparse attention for tokens 513 to 1024")


@pytest.fixture(scope="module")
def server(model):
    with serve(MODEL_NAME=model, MINFERENCE_DENSITY=0.3, **SETTINGS) as server:
        yield server


def test_a_prompt_is_exact_up_to_the_start_and_approximate_after(server, dense_logprobs):
    logprobs = prompt_logprobs(server)
    assert logprobs[:START] == pytest.approx(dense_logprobs[:START], abs=0.002)
    assert logprobs[START:] != pytest.approx(dense_logprobs[START:], abs=0.02)


def test_a_mixed_batch_gives_the_answers_of_its_jobs_alone(server):
    # The short ones decode while the long ones are read, and shift their chunks.
    prompts = [tokens(count, seed=count) for count in (7, 333, 1300, 1152, 40)]
    job = {**GREEDY, "prompt_logprobs": 0}  # Which also keeps the prefix cache out of it.
    together = joined(run(server, {**job, "prompt": prompts}))
    for prompt, mixed in zip(prompts, together, strict=True):
        (alone,) = joined(run(server, {**job, "prompt": prompt}))
        assert mixed["text"] == alone["text"]
        assert mixed["logprobs"] == pytest.approx(alone["logprobs"], abs=0.001)
        assert mixed["prompt_logprobs"][1:] == pytest.approx(
            alone["prompt_logprobs"][1:], abs=0.001
        )


def test_a_cached_prefix_changes_no_answer(server):
    prompt = tokens(1800, seed=1)
    run(server, {"prompt": prompt[:1024] + tokens(400, seed=2), "max_tokens": 1})
    (cached,) = run(server, {**GREEDY, "prompt": prompt})
    (fresh,) = run(server, {**GREEDY, "prompt": prompt, "prompt_logprobs": 0})
    assert [chunk["metrics"]["cached_tokens"] for chunk in (cached, fresh)] == [1024, 0]
    assert cached["choices"][0]["logprobs"] == pytest.approx(
        fresh["choices"][0]["logprobs"], abs=0.001
    )


def test_the_metrics_and_the_log_say_when_it_acted(server):
    (short,) = run(server, {"prompt": tokens(START, seed=3), "max_tokens": 1})
    (long,) = run(server, {"prompt": tokens(3000, seed=4), "max_tokens": 1})
    assert short["metrics"]["attention_density"] == 1
    assert long["metrics"]["attention_density"] == pytest.approx(0.43, abs=0.01)
    assert "Sparse attention is on: past its first 512 tokens" in server.log

    route(server, "/v1/completions", prompt=tokens(3900, seed=5), max_tokens=1)
    server.wait_for(r"Sparse attention for tokens \d+ to 3712 ")
