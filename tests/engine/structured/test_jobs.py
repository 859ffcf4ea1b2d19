"""Constraints on real engines."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.numpy import load_file, save_file

from podllm import Generator, InvalidRequest
from tests.engine.structured.rig import AMBIGUOUS, FREEZING, WORDS, optional_keys, write_tekken
from tests.support.jobs import COUNT, FRANCE, call, joined, route, run, texts
from tests.support.models import VOCABULARY, make_fast_model
from tests.support.servers import serve

pytestmark = pytest.mark.engine

GREEDY = {"prompt": COUNT, "temperature": 0, "max_tokens": 12}
FIVES = {"type": "integer", "multipleOf": 5, "minimum": 11, "maximum": 99}
TOOL_CALLS = 9


def test_back_ends_share_a_batch(smol_server):
    tag = {"type": "structural_tag", "format": {"type": "const_string", "value": "tagged"}}
    short = {"type": "string", "pattern": "^[x-z]+$", "maxLength": 3}
    cases = [
        ({"guided_grammar": 'root ::= "p" | "q"'}, "p|q"),
        ({"guided_json": FIVES}, "[1-9][05]"),
        ({"guided_json": short}, '"[x-z]{1,3}"'),
        ({"response_format": tag}, "tagged"),
    ]
    with ThreadPoolExecutor() as pool:
        answers = pool.map(lambda case: texts(run(smol_server, GREEDY | case[0])), cases)
    for (text,), (_, pattern) in zip(answers, cases, strict=True):
        assert re.fullmatch(pattern, text)


@pytest.mark.parametrize(
    "constraint",
    [{"guided_regex": FREEZING}, {"guided_regex": WORDS}, {"guided_json": optional_keys(2000)}],
    ids=["freezing", "words", "keys"],
)
def test_constraints_that_froze_the_engine_are_answered(smol_server, constraint):
    (choice,) = joined(run(smol_server, GREEDY | constraint))
    assert choice["text"]
    assert choice["finish_reason"] in ("stop", "length")


def test_a_costly_token_fails_its_job_with_the_cause(smol_server):
    fields = {"guided_grammar": AMBIGUOUS, "max_tokens": 50, "temperature": 0}
    for job in (
        {"prompt": COUNT, **fields},
        {"route": "/v1/completions", "body": {"prompt": COUNT, "stream": True, **fields}},
    ):
        with pytest.raises(InvalidRequest, match="too costly, one token took") as caught:
            run(smol_server, job)
        assert caught.value.param == "structured_outputs"
    choices = joined(run(smol_server, {"prompt": ["Hi", "Ho"], **fields}))
    assert ["too costly" in choice["error"]["message"] for choice in choices] == [True, True]
    assert texts(run(smol_server, GREEDY | {"max_tokens": 2})) == [" 4"]


def test_a_costly_compile_blocks_no_other_constraint(smol_server):
    costly = call(smol_server, "/run", {"input": GREEDY | {"guided_json": optional_keys(8000)}})
    assert texts(run(smol_server, GREEDY | {"guided_regex": "unblocked"})) == ["unblocked"]
    assert call(smol_server, f"/status/{costly['id']}")["status"] == "IN_PROGRESS"
    assert call(smol_server, f"/cancel/{costly['id']}", {})["status"] == "CANCELLED"


@pytest.mark.long
def test_a_dead_fork_server_is_replaced(fast_model):
    job = {"prompt": "Hi", "guided_grammar": 'root ::= "p"'}
    with serve(MODEL_NAME=fast_model, MAX_MODEL_LEN=128) as server:
        before = set(server.descendants())
        assert texts(run(server, job)) == ["p"]
        (fork_server,) = {one.parent() for one in set(server.descendants()) - before}
        fork_server.kill()
        while fork_server.is_running() and fork_server.status() != "zombie":
            pass
        assert texts(run(server, job)) == ["p"]
        assert texts(run(server, {"prompt": "Hi", "guided_json": {"const": 1}})) == ["1"]


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    """Random weights, so only the constraint can make an answer valid. It also speculates."""
    folder = make_fast_model(tmp_path_factory.mktemp("mistral"))
    for file in folder.glob("*token*.json"):
        file.unlink()
    blanks = [token for token, text in write_tekken(folder, VOCABULARY).items() if text.isspace()]
    weights = load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][:, 0] = 20
    weights["lm_head.weight"][TOOL_CALLS, 0] = 10  # It says this token wherever it may.
    weights["lm_head.weight"][blanks, 0] = -10
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    with serve(
        MODEL_NAME=folder,
        TOKENIZER_MODE="mistral",
        DTYPE="float32",
        SPECULATIVE_CONFIG='{"method": "ngram", "num_speculative_tokens": 3}',
        MAX_MODEL_LEN=1024,
    ) as server:
        yield server


@pytest.mark.parametrize(
    "choice", ["auto", "required", {"type": "function", "function": {"name": "pay"}}]
)
def test_a_recent_mistral_model_calls_a_tool_with_valid_arguments(mistral, choice):
    parameters = {
        "type": "object",
        "properties": {"cents": FIVES},
        "required": ["cents"],
    }
    tool = {"name": "pay", "parameters": parameters, "strict": choice == "auto"}
    body = route(
        mistral,
        "/v1/chat/completions",
        messages=FRANCE,
        tools=[{"type": "function", "function": tool}],
        tool_choice=choice,
        parallel_tool_calls=False,
        temperature=1,
        seed=1,
        n=3,
        max_tokens=400,
    )
    for one in body["choices"]:
        (made,) = one["message"]["tool_calls"]
        assert made["function"]["name"] == "pay"
        assert json.loads(made["function"]["arguments"])["cents"] in range(15, 100, 5)


def test_a_generator_gets_the_tool_calls(mistral):
    parameters = {"type": "object", "properties": {}, "additionalProperties": False}
    tool = {"name": "ring", "parameters": parameters, "strict": True}
    options = {"tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 400}
    with Generator.connect(mistral.url) as llm:
        ((sample,),) = llm.chat(
            FRANCE, tools=[{"type": "function", "function": tool}], seed=1, **options
        )
    assert [made["function"]["name"] for made in sample.tool_calls] == ["ring"]


def test_a_mistral_chat_without_tools_gets_no_tool_grammar(mistral):
    """That grammar would forbid the token that this model likes best."""
    asked = {"messages": FRANCE, "max_tokens": 2, "temperature": 0, "return_token_ids": True}
    (choice,) = route(mistral, "/v1/chat/completions", **asked)["choices"]
    assert choice["token_ids"] == [TOOL_CALLS] * 2
    assert joined(run(mistral, asked))[0]["token_ids"] == [TOOL_CALLS] * 2
    events = route(mistral, "/v1/chat/completions", stream=True, **asked)
    assert events[-1]["choices"][0]["finish_reason"] == "length"
    assert route(mistral, "/v1/responses", input="Hi", max_output_tokens=2)["usage"]


@pytest.mark.parametrize(
    "constraint",
    [
        {"guided_regex": "(x [ab] ){8}[0-9]"},
        {"guided_grammar": 'root ::= ("x " [ab] " "){8} [0-9]'},
    ],
)
def test_a_constraint_holds_under_speculative_decoding(mistral, constraint):
    job = {"prompt": "x a x b " * 30, "temperature": 1, "seed": 1, "n": 4, "max_tokens": 200}
    for text in texts(run(mistral, job | constraint)):
        assert re.fullmatch("(x [ab] ){8}[0-9]", text)


def test_drafts_are_judged_under_the_jobs_own_sampling(mistral):
    job = {"prompt": "x a x b " * 30, "guided_regex": "(x [a-f] ){16}", "max_tokens": 200}
    greedy = texts(run(mistral, job | {"temperature": 0}))
    assert texts(run(mistral, job | {"temperature": 1.5, "top_p": 1e-6})) == greedy
