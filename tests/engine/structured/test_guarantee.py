"""On real engines, a finished answer or tool call fits its schema, or it is an error."""

import json
import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from jsonschema import validate

from podllm import Generator, InvalidRequest
from tests.batch.harness import REAL_BATCH, Batch
from tests.engine.parsers.families import template, write_tokenizer
from tests.engine.structured.everyday import random_schema
from tests.support.jobs import joined, route, run, texts
from tests.support.models import make_fast_model
from tests.support.servers import serve
from tests.support.shapes import shapes

pytestmark = pytest.mark.engine

CHAT = "/v1/chat/completions"
QUESTION = "What is the capital of France? Answer in JSON."
ASKED = [{"role": "user", "content": QUESTION}]
GREEDY = {"messages": ASKED, "temperature": 0, "max_tokens": 60}
TEXT = {"type": "string"}
CONTACT = {"type": "object", "properties": {"email": TEXT, "phone": TEXT}, "required": []}
EITHER = [{"required": ["email"]}, {"required": ["phone"]}]


def holding(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def answer(server, schema, **fields):
    wanted = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema, "strict": True}}
    (choice,) = route(server, CHAT, response_format=wanted, **GREEDY | fields)["choices"]
    assert choice["finish_reason"] == "stop"
    return json.loads(choice["message"]["content"])


class TestWithSmol:
    @pytest.mark.parametrize(
        "schema",
        [
            CONTACT | {"anyOf": EITHER},
            CONTACT | {"oneOf": EITHER},
            holding(city=TEXT) | {"required": ["city", "country"]},
            holding(stars={"type": "integer"})
            | {"additionalProperties": False, "patternProperties": {"^stars$": {}}},
        ],
        ids=["anyOf", "oneOf", "required-unlisted", "patternProperties"],
    )
    def test_keywords_combine_with_properties(self, smol_server, schema):
        validate(answer(smol_server, schema), schema)

    def test_a_pattern_is_a_search(self, smol_server):
        assert answer(smol_server, holding(city=TEXT | {"pattern": "^[A-Z]"})) == {"city": "Paris"}

    @pytest.mark.parametrize(
        "schema",
        [
            holding(city=TEXT | {"not": {"const": "Paris"}}),
            holding(city=TEXT | {"pattern": "^(?!Paris)[A-Z][a-z]+$"}),
            holding(city=TEXT)
            | {"if": {"required": ["city"]}, "then": holding(city={"const": "Rome"})},
        ],
        ids=["not", "lookahead", "if-then"],
    )
    def test_what_no_grammar_holds_is_checked_afterwards(self, smol_server, schema):
        with pytest.raises(InvalidRequest, match=r"does not fit its schema at \$\.city"):
            answer(smol_server, schema)

    def test_an_answer_that_a_stop_text_cuts_is_an_error(self, smol_server):
        with pytest.raises(InvalidRequest, match="not whole JSON"):
            answer(smol_server, holding(city=TEXT), stop=["city"])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Random weights and a token for each byte, so only the constraint makes an answer valid."""
    folder = make_fast_model(tmp_path_factory.mktemp("random"), vocabulary=1024)
    tokenizer = write_tokenizer(folder, template("qwen2.5"))
    options = {"DTYPE": "float32", "MAX_MODEL_LEN": 1024, "MAX_NUM_BATCHED_TOKENS": 256}
    with serve(MODEL_NAME=folder, **options) as server:
        server.bias = lambda text, by: {str(one): by for one in tokenizer.encode(text).ids}
        yield server


def said(body, *keys):
    """The texts under these keys, anywhere in a body or its events, joined."""
    if isinstance(body, dict):
        return "".join(
            value if key in keys and isinstance(value, str) else said(value, *keys)
            for key, value in body.items()
        )
    return "".join(said(one, *keys) for one in body) if isinstance(body, list) else ""


def every_shape(schema, stream):
    jobs = shapes("Hi", stream, schema)
    return [*jobs.values(), jobs["plain native"] | {"detokenize": False}]


def call(server, path, parameters, choice, stream):
    """Force a call with no `strict`, and return its arguments."""
    named, tool = choice == "named", {"name": "fly", "parameters": parameters}
    common = {"stream": stream, "temperature": 0}
    if path == "/v1/messages":
        choice = {"type": "tool", "name": "fly"} if named else {"type": "any"}
        choice["disable_parallel_tool_use"] = True
        tools = [{"name": "fly", "input_schema": parameters}]
        body = route(
            server, path, messages=ASKED, tools=tools, tool_choice=choice, max_tokens=200, **common
        )
        return json.loads(said(body, "partial_json")) if stream else body["content"][-1]["input"]
    function = {"type": "function"} | ({"function": tool} if path == CHAT else tool)
    name = {"function": {"name": "fly"}} if path == CHAT else {"name": "fly"}
    common |= {"messages": ASKED} if path == CHAT else {"input": QUESTION}
    choice = {"type": "function", **name} if named else choice
    body = route(
        server, path, tools=[function], tool_choice=choice, parallel_tool_calls=False, **common
    )
    return json.loads(said(body[-1] if stream and path != CHAT else body, "arguments"))


TRUE_OR_NOTHING = {"type": "boolean", "not": {"type": "boolean"}}
FORCED = [
    (CHAT, "named", False),
    (CHAT, "required", True),
    ("/v1/responses", "named", True),
    ("/v1/responses", "required", False),
    ("/v1/messages", "named", True),
    ("/v1/messages", "required", False),
]


class TestOnEveryShape:
    @pytest.mark.parametrize("stream", [False, True])
    def test_an_answer_fits_or_fails_its_job(self, server, stream):
        for job in every_shape({"type": "boolean"}, stream):
            assert run(server, job)
        for job in every_shape(TRUE_OR_NOTHING, stream):
            with pytest.raises(InvalidRequest, match="The answer does not fit its schema"):
                run(server, job)

    def test_an_answer_that_is_cut_off_says_so_and_is_no_error(self, server):
        job = {"prompt": "Hi", "guided_json": TRUE_OR_NOTHING, "temperature": 0, "max_tokens": 2}
        assert joined(run(server, job))[0]["finish_reason"] == "length"
        assert route(server, "/v1/completions", **job)["choices"][0]["finish_reason"] == "length"

    def test_echo_is_refused_beside_a_schema(self, server):
        with pytest.raises(InvalidRequest, match="echo cannot be used with a schema"):
            route(server, "/v1/completions", prompt="Hi", echo=True, guided_json=TEXT)

    @pytest.mark.parametrize("stream", [False, True])
    def test_a_misfit_is_the_error_of_its_own_choice(self, server, stream):
        odd = {"type": "integer", "minimum": 0, "maximum": 9, "not": {"multipleOf": 2}}
        job = {"prompt": "Hi", "guided_json": odd, "n": 8, "seed": 1, "temperature": 2}
        choices = joined(run(server, job | {"stream": stream}))
        outcomes = {(int(one["text"]) % 2, one["finish_reason"], "error" in one) for one in choices}
        assert outcomes == {(1, "stop", False), (0, "error", True)}

    def test_a_generator_sees_the_error(self, server):
        with (
            Generator.connect(server.url) as llm,
            pytest.raises(InvalidRequest, match="does not fit its schema"),
        ):
            llm.generate("Hi", schema=TRUE_OR_NOTHING, temperature=0)

    def test_a_batch_row_gets_the_error(self, server, tmp_path):
        flags = ("--endpoint", server.url, "--schema", json.dumps(TRUE_OR_NOTHING))
        batch = Batch(tmp_path, [{"prompt": "Hi"}], *flags, command=REAL_BATCH)
        batch.run("--temperature", 0, expect=1)
        assert "does not fit its schema" in batch.results()[0]["error"]["message"]

    def test_white_space_ends_for_a_model_that_loves_it(self, server):
        job = {"prompt": "Hi", "guided_json": holding(a={"const": 1}), "temperature": 0}
        (text,) = texts(run(server, job | {"logit_bias": server.bias("\n", 50), "max_tokens": 99}))
        assert json.loads(text) == {"a": 1}
        assert max(map(len, re.findall("\n+", text))) == 8

    @pytest.mark.parametrize(("path", "choice", "stream"), FORCED)
    def test_a_forced_call_is_bound_and_checked(self, server, path, choice, stream):
        airports = holding(code={"enum": ["CDG", "LHR"]})
        validate(call(server, path, airports, choice, stream), airports)
        with pytest.raises(InvalidRequest, match="call of fly does not fit") as caught:
            call(server, path, holding(a=TRUE_OR_NOTHING), choice, stream)
        assert caught.value.param == "tools"


def test_a_seed_gives_one_answer_however_its_prompt_is_read(server):
    """The first run reads the prompt in several steps, and the second finds most of it cached."""
    job = {"prompt": "Once upon a time. " * 40, "temperature": 1, "max_tokens": 6}
    job |= {"return_token_ids": True, "ignore_eos": True}
    first, again, other = (joined(run(server, job | {"seed": seed})) for seed in (1, 1, 2))
    assert first[0]["token_ids"] == again[0]["token_ids"] != other[0]["token_ids"]


def test_generated_schemas_get_valid_answers_from_a_random_model(server):
    """A grammar can hold all of these, so an error is a failure too."""
    schemas = [random_schema(random.Random(seed)) for seed in range(40)]
    job = {"prompt": "Hi", "n": 4, "seed": 1, "temperature": 1, "max_tokens": 150}
    job["logit_bias"] = server.bias('"}]', 4) | server.bias("ingb", 2)
    with ThreadPoolExecutor(8) as pool:
        answers = pool.map(lambda one: joined(run(server, job | {"guided_json": one})), schemas)
    pairs = [(one, choice) for one, some in zip(schemas, answers, strict=True) for choice in some]
    stopped = [(one, choice) for one, choice in pairs if choice["finish_reason"] != "length"]
    assert len(stopped) > len(pairs) / 2
    for schema, choice in stopped:
        assert choice["finish_reason"] == "stop", (schema, choice)
        validate(json.loads(choice["text"]), schema)
