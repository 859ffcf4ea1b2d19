"""On the fast model, spawned: the start that vLLM falls back to when a fork is not safe."""

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from podllm import InvalidRequest
from podllm.jobs.sampling import SAMPLING_NAMES
from tests.support.generated import EDGES, json_values
from tests.support.jobs import FRANCE, call, joined, route, run
from tests.support.models import fast_dtype
from tests.support.servers import serve

pytestmark = pytest.mark.engine

SHORT = {"prompt": "Hi", "max_tokens": 2, "ignore_eos": True}
BODIES = {
    None: SHORT,
    "/v1/completions": SHORT,
    "/v1/chat/completions": {"messages": FRANCE, "max_tokens": 2},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 2},
    "/v1/messages": {"messages": FRANCE, "max_tokens": 2},
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {"tokens": [1]},
}
ROUTE_FIELDS = {
    *("prompt", "messages", "input", "tokens", "model", "stream", "echo", "priority", "suffix"),
    *("tools", "tool_choice", "vllm_xargs", "kv_transfer_params", "chat_template_kwargs"),
    *("cache_salt", "request_id", "stream_options", "stream_interval", "prompt_embeds"),
}


@pytest.fixture(scope="module")
def server(fast_model, tmp_path_factory):
    script = tmp_path_factory.mktemp("spawned") / "handler.py"
    script.write_text("import podllm\npodllm.run()\n")  # No `__main__` guard.
    variables = {
        "DTYPE": fast_dtype(),
        "MAX_MODEL_LEN": 128,
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
        "MAX_RESULT_BYTES": 2_000_000,
    }
    with serve(script=script, MODEL_NAME=fast_model, **variables) as process:
        yield process


def as_job(path, body):
    return {"openai_route": path, "openai_input": body} if path else body


@settings(
    derandomize=True,
    max_examples=600,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(
    path=st.sampled_from([None, None, "/v1/completions", *BODIES]),
    name=st.sampled_from(sorted(SAMPLING_NAMES | ROUTE_FIELDS)),
    value=st.sampled_from(EDGES)
    | json_values(st.sampled_from(["json", "regex", "choice", "type", "role", "content", "7"])),
)
def test_a_hostile_value_is_answered_or_refused(server, path, name, value):
    try:
        outcome = run(server, as_job(path, BODIES[path] | {name: value}))
    except InvalidRequest as refusal:
        outcome = refusal.message
    assert outcome


def test_the_engine_still_answers_after_them(server):
    assert run(server, SHORT)[0]["usage"]["output"] == 2
    assert server.log.count("Ready in") == 1


@pytest.mark.parametrize("path", [None, "/v1/completions"])
@pytest.mark.parametrize("many", [{"prompt": ["Hi"] * 4096}, {"n": 4096}])
def test_a_short_job_overtakes_one_of_4096_sequences(server, path, many):
    body = SHORT | many | {"max_tokens": 100, "stream": True}
    big = call(server, "/run", {"input": as_job(path, body)})["id"]
    while not call(server, f"/stream/{big}")["stream"]:  # Each call waits for news.
        pass
    assert run(server, SHORT)[0]["usage"]["output"] == 2
    assert call(server, f"/status/{big}")["status"] == "IN_PROGRESS"
    call(server, f"/cancel/{big}", {})
    tokens = server.wait_for(rf"job={big} .*output_tokens=(\d+)")[1]
    assert int(tokens) < 4096 * 100 / 4


@pytest.mark.parametrize("stream", [False, True])
def test_more_samples_than_the_batch_holds_all_arrive_with_their_own_seeds(server, stream):
    job = SHORT | {"n": 300, "seed": 5, "return_token_ids": True, "stream": stream}
    samples = [tuple(choice["token_ids"]) for choice in joined(run(server, job))]
    assert len(samples) == 300
    assert len(set(samples)) > 290
    assert len(route(server, "/v1/completions", **SHORT, n=300)["choices"]) == 300


def test_a_huge_prompt_is_refused_or_cut_before_it_is_tokenized(server):
    huge = {"prompt": "word " * 1_900_000, "max_tokens": 1}
    with pytest.raises(InvalidRequest, match="too long: at least"):
        run(server, huge)
    assert run(server, huge | {"truncate_prompt_tokens": 5})[0]["usage"]["input"] == 5


@pytest.mark.parametrize("path", [None, "/v1/completions"])
def test_a_result_that_cannot_fit_is_given_up_early(server, path):
    body = SHORT | {"n": 4096, "max_tokens": 20, "logprobs": 20}
    job = call(server, "/runsync?wait=300000", {"input": as_job(path, body)})
    assert "MAX_RESULT_BYTES" in job["error"]
    assert int(server.wait_for(rf"job={job['id']} .*output_tokens=(\d+)")[1]) < 4096 * 20 / 2


def test_a_prompts_logprobs_count_for_each_sample_that_echoes_them(server):
    body = SHORT | {"prompt": list(range(100, 200)), "echo": True, "logprobs": 5}
    for choice in route(server, "/v1/completions", **body, n=9)["choices"]:
        assert len(choice["logprobs"]["token_logprobs"]) == 102
    with pytest.raises(InvalidRequest, match="logprobs of the prompt, and MAX_RESULT_BYTES"):
        route(server, "/v1/completions", **body, n=100)
