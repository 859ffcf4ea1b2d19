import json
import re

import pytest

from podllm import InvalidRequest
from podllm.vllm_releases import installed_version
from tests.support.jobs import COUNT, FRANCE, joined, run, texts

pytestmark = pytest.mark.engine

GREEDY = {"prompt": COUNT, "temperature": 0, "max_tokens": 12}
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}
COSTLY_SCHEMA = {"properties": {f"p{n}": {} for n in range(1000)}, "maxProperties": 750}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("parameters", "text", "reason"),
    [
        ({"max_tokens": "5", "ignore_eos": "true"}, " 4, 5", "length"),
        ({"stop": "5, 6"}, " 4, ", "stop"),
        ({"stop": [*"abcde", "6"], "include_stop_str_in_output": True}, " 4, 5, 6", "stop"),
        ({"stop": ",", "min_tokens": 4}, " 4, 5", "stop"),
        ({"eos_token_id": 28}, " 4", "stop"),
        ({"logit_bias": {"28": 100}, "max_tokens": 3}, ",,,", "length"),
        ({"allowed_token_ids": [28], "max_tokens": 2}, ",,", "length"),
    ],
)
def test_parameters_reach_the_sampler(smol_server, parameters, text, reason, stream):
    (choice,) = joined(run(smol_server, GREEDY | parameters | {"stream": stream}))
    assert (choice["text"], choice["finish_reason"]) == (text, reason)


def test_a_bad_word_is_never_generated(smol_server):
    assert "4" in texts(run(smol_server, GREEDY | {"max_tokens": 3}))[0]
    assert "4" not in texts(run(smol_server, GREEDY | {"bad_words": ["4"], "max_tokens": 3}))[0]


def test_a_prompt_with_the_template_is_one_user_turn(smol_server):
    short = {"temperature": 0, "max_tokens": 8}
    (chat,) = run(smol_server, {"messages": [FRANCE, FRANCE], **short})
    (prompt,) = run(
        smol_server, {"prompt": FRANCE[0]["content"], "apply_chat_template": 1, **short}
    )
    assert texts([chat]) == texts([prompt]) * 2
    assert "Paris" in texts([prompt])[0]
    assert chat["usage"]["input"] == 2 * prompt["usage"]["input"]


def test_seeded_samples_differ_from_each_other_but_not_between_runs(smol_server):
    job = {"prompt": "Once", "n": 3, "seed": 1, "max_tokens": 6, "ignore_eos": True}
    samples = texts(run(smol_server, job))
    assert len(set(samples)) == 3
    assert texts(run(smol_server, job | {"stream": True})) == samples


def test_a_jobs_largest_chunk_size_holds(smol_server):
    chunks = run(smol_server, GREEDY | {"stream": True, "max_batch_size": 1, "n": 2})
    assert [chunk["usage"]["output"] for chunk in chunks] == list(range(1, 25))


def test_scoring_a_prompt_gives_token_ids_that_work_as_a_prompt(smol_server):
    (scored,) = joined(run(smol_server, {"prompt": COUNT, "max_tokens": 0, "prompt_logprobs": 2}))
    assert scored["text"] == ""
    assert scored["prompt_logprobs"][0] is None
    assert len(scored["prompt_top_logprobs"][1]) == 2
    by_ids = run(smol_server, GREEDY | {"prompt": scored["prompt_token_ids"], "detokenize": False})
    (by_text,) = joined(run(smol_server, GREEDY | {"return_token_ids": True}))
    assert [(c["text"], c["token_ids"]) for c in joined(by_ids)] == [("", by_text["token_ids"])]


def test_chosen_tokens_logprobs_need_the_v2_model_runner(smol_server):
    job = GREEDY | {"logprob_token_ids": [9, 28], "max_tokens": 1}
    if installed_version() == "0.32.0":  # There a CPU has the older runner.
        with pytest.raises(InvalidRequest, match="V2 model runner") as caught:
            run(smol_server, job)
        assert caught.value.param == "logprob_token_ids"
    else:
        ((top,),) = (choice["top_logprobs"] for choice in joined(run(smol_server, job)))
        assert [entry["token_id"] for entry in top] == [9, 28]


def test_truncation_keeps_the_end_of_a_huge_prompt(smol_server):
    job = GREEDY | {"prompt": "word " * 500_000 + COUNT, "truncate_prompt_tokens": 9}
    (chunk,) = run(smol_server, job)
    assert chunk["usage"]["input"] == 9
    assert texts([chunk])[0].startswith(" 4, 5")


def test_a_prompt_that_the_model_cannot_take_fails_alone(smol_server):
    choices = joined(run(smol_server, GREEDY | {"prompt": ["word " * 3000, COUNT, [99999]]}))
    assert [choice["finish_reason"] for choice in choices] == ["error", "length", "error"]
    assert "MAX_MODEL_LEN" in choices[0]["error"]["message"]


def test_metrics_show_the_prefix_cache_and_the_first_token(smol_server):
    job = {"prompt": "A long prefix. " * 50, "max_tokens": 3, "ignore_eos": True}
    first, second = (run(smol_server, job)[0]["metrics"] for _ in range(2))
    assert first["cached_tokens"] == 0 < second["cached_tokens"]
    assert 0 < second["first_token_ms"] < second["total_ms"]


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"guided_json": SCHEMA}, r'\s*\{\s*"ok"\s*:\s*(true|false)\s*\}\s*'),
        ({"structured_outputs": {"json": json.dumps(SCHEMA)}}, r'\s*\{\s*"ok".*'),
        (
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"name": "a", "schema": SCHEMA},
                }
            },
            r'\s*\{\s*"ok".*',
        ),
        ({"response_format": {"type": "json_object"}}, r"\s*\{.*"),
        ({"guided_choice": ["aye", "nay"]}, "aye|nay"),
        ({"guided_regex": "[x-z]{3}"}, "[x-z]{3}"),
        ({"guided_grammar": 'root ::= "p" | "q"'}, "p|q"),
    ],
)
def test_structured_output_holds_on_native_and_openai_jobs(smol_server, constraint, pattern):
    job = GREEDY | {"prompt": "Is ice cold? ", "max_tokens": 16} | constraint
    (body,) = run(smol_server, {"openai_route": "/v1/completions", "openai_input": job})
    assert texts(run(smol_server, job)) == [body["choices"][0]["text"]]
    assert re.fullmatch(pattern, body["choices"][0]["text"], re.DOTALL)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "dead_end",
    [
        {"guided_json": {"anyOf": [{"$ref": "#"}]}},
        {"guided_grammar": 'root ::= "a" loop\nloop ::= loop'},
        {"guided_choice": ["aye"], "allowed_token_ids": [32]},
    ],
)
def test_a_constraint_that_cannot_be_met_is_the_callers_to_fix(smol_server, dead_end, stream):
    fields = dead_end | {"stream": stream, "max_tokens": 8}
    for job in (
        {"prompt": "Hi", **fields},
        {"route": "/v1/completions", "body": {"prompt": "Hi", **fields}},
        {"route": "/v1/chat/completions", "body": {"messages": FRANCE, **fields}},
    ):
        with pytest.raises(InvalidRequest, match="left no token") as caught:
            run(smol_server, job)
        assert caught.value.param == "structured_outputs"
    choices = joined(run(smol_server, {"prompt": ["Hi", "Ho"], **fields}))
    assert [choice["error"]["type"] for choice in choices] == ["invalid_request_error"] * 2


@pytest.mark.parametrize(
    ("job", "param"),
    [
        (GREEDY | {"guided_regex": "("}, "structured_outputs"),
        (GREEDY | {"guided_json": {"type": "sandwich"}}, "structured_outputs"),
        (GREEDY | {"guided_json": COSTLY_SCHEMA}, "structured_outputs"),
        (GREEDY | {"temperature": 1, "n": 2, "seed": 2**63 - 1}, "seed"),
        (GREEDY | {"temperature": 1, "n": 20, "seed": 2**63 - 10}, "seed"),
        (GREEDY | {"bad_words": ["a b " * 400]}, "bad_words"),
        (GREEDY | {"allowed_token_ids": list(range(1025))}, "allowed_token_ids"),
        (GREEDY | {"logit_bias": dict.fromkeys(range(1025), 1)}, "logit_bias"),
        (GREEDY | {"stop_token_ids": list(range(200)), "min_tokens": 1}, "stop_token_ids"),
        ({"messages": [{"role": "user", "content": 5}]}, "messages"),
        (
            {
                "messages": [
                    {
                        "role": "user",
                        "content": [{"type": "image_url", "image_url": {"url": "data:,"}}],
                    }
                ]
            },
            "messages",
        ),
    ],
)
def test_what_only_the_engine_can_judge_is_refused_by_name(smol_server, job, param):
    with pytest.raises(InvalidRequest) as caught:
        run(smol_server, job)
    assert caught.value.param == param
