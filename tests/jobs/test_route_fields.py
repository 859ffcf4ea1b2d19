"""What podllm does to a route's body before vLLM sees it, and to the answer afterwards."""

import ast
from dataclasses import replace

import pytest

from builder.tools import package_folder
from podllm import InvalidRequest
from podllm.jobs import routes
from tests.support.fake_engine import FACTS
from tests.support.jobs import FRANCE, events

TIDES = {"name": "tide_times", "parameters": {"type": "object"}}
ANTHROPIC = frozenset({"model", "messages", "max_tokens", "stop_sequences", "thinking", "system"})
MORE_ROUTES = {
    routes.MESSAGES: ANTHROPIC,
    routes.COUNT_TOKENS: ANTHROPIC,
    "/score": frozenset({"model", "queries", "documents"}),
    "/v2/rerank": frozenset({"model", "query", "documents"}),
}
_REGISTERS = ("get", "post", "put", "delete", "websocket", "api_route", "add_api_route")


def chat(**body):
    return {"route": routes.CHAT, "body": {"messages": FRANCE, "max_tokens": 2, **body}}


@pytest.fixture
def wide(worker):
    worker.engine.model = replace(FACTS, routes={**FACTS.routes, **MORE_ROUTES})
    return worker


def test_each_route_of_the_installed_vllm_is_offered_or_closed():
    found = set()
    for file in (package_folder("vllm") / "entrypoints").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            match node:
                case ast.Call(ast.Attribute(attr=verb), [ast.Constant(str(path)), *_]):
                    found |= {path} if verb in _REGISTERS and path.startswith("/") else set()
    assert found >= routes.OFFERED.keys() - {"/metrics"}
    assert [path for path in found - routes.OFFERED.keys() if not routes.why_closed(path)] == []
    assert not any(map(routes.why_closed, routes.OFFERED))


@pytest.mark.parametrize("route", ["/v1/models/fake", "/v1//models/f%61ke/", "v1/models//fake"])
async def test_a_model_is_found_by_its_id(worker, route):
    assert await worker.run({"route": route}) == [{"id": "fake", "object": "model"}]


async def test_a_model_that_is_not_listed_is_not_found(worker):
    error = await worker.refusal({"route": "/v1/models/../../invocations"})
    assert (error.code, error.param) == (404, "model")


def test_a_stream_keeps_its_kind_of_event_after_a_stray_slash(worker):
    reply = worker.reply({"route": "/v1//messages/", "body": {"stream": True}})
    assert reply.error_chunk(InvalidRequest("No.")).startswith("event: error\n")


async def test_a_wrap_sees_the_route_without_stray_slashes(make_worker):
    async def wrap(job, generate):
        yield job["input"]["route"]

    assert await make_worker(wrap=wrap).run({"route": "/v1//completions/"}) == [routes.COMPLETIONS]


async def test_functions_that_the_model_would_not_see_are_refused_by_name(worker):
    worker.engine.model = replace(FACTS, shows_tools=False)
    assert (await worker.refusal(chat(functions=[TIDES]))).param == "functions"


async def test_null_is_unset_and_other_names_become_the_routes_own(worker):
    given = {"max_tokens": None, "max_new_tokens": 32000, "do_sample": False, "n": None}
    await worker.run(chat(**given, early_stopping=False, guided_decoding={"regex": "a"}))
    expected = {"max_tokens": 2048, "temperature": 0, "structured_outputs": {"regex": "a"}}
    assert worker.engine.asked == [{"messages": FRANCE, "model": "fake", **expected}]


async def test_functions_and_their_earlier_calls_become_tools(worker):
    call = {"name": "tide_times", "arguments": "{}"}
    earlier = [{"role": "assistant", "function_call": call}, {"role": "function", "content": "9"}]
    await worker.run(chat(messages=[*FRANCE, *earlier], functions=[TIDES], function_call="none"))
    (body,) = worker.engine.asked
    assert (body["tools"], body["tool_choice"]) == (
        [{"type": "function", "function": TIDES}],
        "none",
    )
    _, asked, answered = body["messages"]
    assert asked["tool_calls"][0]["function"] == call
    assert (answered["role"], answered["tool_call_id"]) == ("tool", asked["tool_calls"][0]["id"])


async def test_greedy_samples_are_generated_once(worker):
    (body,) = await worker.run(chat(n=3, temperature=0))
    assert [choice["index"] for choice in body["choices"]] == [0, 1, 2]
    assert body["usage"]["completion_tokens"] == 6
    streamed = events(await worker.run(chat(n=3, temperature=0, stream=True)))
    assert [event["choices"][0]["index"] for event in streamed] == [0, 1, 2] * 2
    assert [asked["n"] for asked in worker.engine.asked] == [1, 1]


async def test_copies_count_towards_the_results_size(make_worker):
    job = chat(n=1000, temperature=0)
    assert (await make_worker(max_result_bytes=20_000).refusal(job)).code == 413


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        (routes.CHAT, {"functions": "tides"}, "functions must be a list"),
        (routes.CHAT, {"function_call": {"name": "a"}}, "functions must be a list"),
        (routes.CHAT, {"functions": [TIDES], "function_call": "a"}, "function_call must be"),
        (routes.CHAT, {"functions": [TIDES], "tools": [{}]}, "only one form"),
        (routes.CHAT, {"functions": [{"name": "a" * 300_000}]}, "MAX_SCHEMA_BYTES"),
        (routes.CHAT, {"best_of": 2, "n": 3}, "best_of must be at least n"),
        (routes.CHAT, {"best_of": 2, "stream": True}, "cannot be streamed"),
        (routes.CHAT, {"best_of": 5000}, "MAX_SEQUENCES_PER_JOB"),
        (routes.CHAT, {"n": 5000, "temperature": 0}, "MAX_SEQUENCES_PER_JOB"),
        (routes.CHAT, {"max_tokens": 2, "max_new_tokens": 3}, "two values"),
        (routes.MESSAGES, {"seed": 1}, "seed is not offered by /v1/messages"),
        (routes.COUNT_TOKENS, {"messages": FRANCE * 10_001}, "10,000"),
        (routes.COUNT_TOKENS, {"system": "tide " * 200_000}, "maximum context length is 2048"),
        (routes.COUNT_TOKENS, {"messages": [{"content": "a" * 50_000}]}, "maximum context length"),
        ("/score", {"queries": "a", "documents": ["b"] * 5000}, "MAX_SEQUENCES_PER_JOB"),
        ("/v2/rerank", {"query": "a" * 600_000, "documents": ["b"]}, "tokenized at once"),
    ],
)
async def test_a_field_that_cannot_be_honoured_is_refused(wide, route, body, words):
    assert words in (await wide.refusal({"route": route, "body": body})).message
    assert not wide.engine.asked


@pytest.mark.parametrize(
    ("job", "words"),
    [
        ({"text": "The harbour was"}, "Rename text to prompt"),
        ({"prompt": "a", "messages": FRANCE}, "has both"),
        ({"prompt": "a", "sampling_params": {"json_schema": {}}}, "name is structured_outputs"),
    ],
)
async def test_another_workers_job_is_told_what_to_change(worker, job, words):
    assert words in (await worker.refusal(job)).message


@pytest.mark.parametrize(
    "job", [{"prompt": "", "messages": FRANCE}, {"prompt": "a", "messages": []}]
)
async def test_an_empty_prompt_or_conversation_beside_the_other_is_absent(worker, job):
    (chunk,) = await worker.run(job | {"max_tokens": 1})
    assert chunk["choices"][0]["text"] == " 0"
