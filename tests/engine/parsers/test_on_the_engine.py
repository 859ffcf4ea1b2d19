"""A model that thinks and then calls a tool, started with no parser named."""

import json

import pytest

from podllm import Generator, InvalidRequest
from tests.engine.parsers.families import make_reciting_model
from tests.support.jobs import FRANCE, events, route, run, texts
from tests.support.servers import serve

pytestmark = pytest.mark.engine

CHAT = "/v1/chat/completions"
THOUGHT = "Ask the sky."
CALL = ["<tool_call>", "\n<function=weather>\n", "<parameter=city>\n", "Paris", "\n</parameter>\n"]
CALL += ["</function>\n", "</tool_call>"]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    phrases = [THOUGHT, "</think>", *CALL, "<|im_end|>"]
    folder = make_reciting_model(tmp_path_factory.mktemp("reciting"), "qwen3.5", phrases)
    with serve(MODEL_NAME=folder, REASONING_PARSER="auto", MAX_MODEL_LEN=1024) as server:
        yield server


def is_the_call(name, arguments):
    return (name, json.loads(arguments)) == ("weather", {"city": "Paris"})


def test_the_start_names_its_parsers_and_still_forks(server):
    for said in ("Tool call parser: qwen3_coder", "Reasoning parser: qwen3", "started by fork"):
        assert said in server.log


@pytest.mark.parametrize("stream", [False, True])
def test_a_chat_gets_its_reasoning_and_its_call(server, stream):
    answer = route(server, CHAT, messages=FRANCE, tools=[WEATHER], stream=stream)
    choices = [body["choices"][0] for body in (answer if stream else [answer])]
    parts = [choice["delta" if stream else "message"] for choice in choices]
    calls = [call["function"] for part in parts for call in part.get("tool_calls", [])]
    assert "".join(part.get("reasoning") or "" for part in parts) == THOUGHT
    assert is_the_call(calls[0]["name"], "".join(call.get("arguments", "") for call in calls))
    assert choices[-1]["finish_reason"] == "tool_calls"


@pytest.mark.parametrize("stream", [False, True])
def test_a_caller_of_functions_gets_a_function_call(server, stream):
    answer = route(server, CHAT, messages=FRANCE, functions=[WEATHER["function"]], stream=stream)
    choices = [body["choices"][0] for body in (answer if stream else [answer])]
    parts = [choice["delta" if stream else "message"] for choice in choices]
    calls = [part["function_call"] for part in parts if "function_call" in part]
    assert is_the_call(calls[0]["name"], "".join(call.get("arguments", "") for call in calls))
    assert choices[-1]["finish_reason"] == "function_call"


def test_a_chunk_merges_the_pieces_of_a_call(server):
    def pieces(**batching):
        body = {"messages": FRANCE, "tools": [WEATHER], "stream": True}
        chunks = run(server, {"openai_route": CHAT, "openai_input": body, **batching})
        deltas = [event["choices"][0]["delta"] for event in events(chunks)]
        calls = [call["function"] for delta in deltas for call in delta.get("tool_calls", [])]
        return [call.get("arguments", "") for call in calls]

    apart, together = pieces(max_batch_size=1), pieces(min_batch_size=50)
    assert "".join(together) == "".join(apart)
    assert len(together) < len(apart)


def test_responses_and_messages_get_the_call(server):
    tool = {"type": "function", **WEATHER["function"]}
    call = route(server, "/v1/responses", input="Rain?", tools=[tool])["output"][-1]
    assert is_the_call(call["name"], call["arguments"])
    tool = {"name": "weather", "input_schema": CITY}
    use = route(server, "/v1/messages", messages=FRANCE, tools=[tool], max_tokens=20)["content"][-1]
    assert (use["name"], use["input"]) == ("weather", {"city": "Paris"})


def test_a_generator_and_a_native_job_in_openai_format_get_the_call(server):
    with Generator.connect(server.url) as llm:
        ((sample,),) = llm.chat(FRANCE, tools=[WEATHER])
    assert sample.reasoning == THOUGHT
    assert is_the_call(**sample.tool_calls[0]["function"])
    (body,) = run(server, {"messages": FRANCE, "tools": [WEATHER], "use_openai_format": True})
    assert is_the_call(**body["choices"][0]["message"]["tool_calls"][0]["function"])


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_that_is_not_written_as_json_is_checked_too(server, stream):
    def ask(city):
        parameters = {"type": "object", "properties": {"city": {"const": "Paris"}}} | city
        tool = {"name": "weather", "parameters": parameters | {"required": ["city"]}}
        asked = {"tools": [WEATHER | {"function": tool}], "tool_choice": "required"}
        options = {"parallel_tool_calls": False, "temperature": 0, "stream": stream}
        return route(server, CHAT, messages=FRANCE, **asked, **options)

    assert "Paris" in json.dumps(ask({}))
    with pytest.raises(InvalidRequest, match="call of weather does not fit"):
        ask({"not": {"properties": {"city": {"const": "Paris"}}}})


@pytest.mark.parametrize("stream", [False, True])
def test_a_schema_is_held_against_what_follows_the_reasoning(server, stream):
    asked = {"guided_json": {"const": 7}, "temperature": 0, "stream": stream}
    assert texts(run(server, {"messages": FRANCE, **asked})) == [f"{THOUGHT}</think>7"]
    assert THOUGHT in json.dumps(route(server, CHAT, messages=FRANCE, **asked))
    assert THOUGHT not in json.dumps(route(server, "/v1/completions", prompt="Hi", **asked))
    asked["guided_json"] |= {"if": {}, "then": {"type": "null"}}
    with pytest.raises(InvalidRequest, match="7 is not of type"):
        run(server, {"messages": FRANCE, **asked})


def test_the_tool_parser_leaves_a_request_without_tools_alone(server):
    said = "".join(CALL)
    assert route(server, CHAT, messages=FRANCE)["choices"][0]["message"]["content"] == said
    events = route(server, CHAT, messages=FRANCE, stream=True)
    assert "".join(event["choices"][0]["delta"].get("content") or "" for event in events) == said
    assert route(server, "/v1/responses", input="Hi")["output"][-1]["content"][0]["text"] == said
    body = route(server, "/v1/messages", messages=FRANCE, max_tokens=20)
    assert body["content"][-1]["text"] == said
    assert texts(run(server, {"messages": FRANCE})) == [f"{THOUGHT}</think>{said}"]


def test_tools_are_refused_where_the_template_has_no_place_for_them(smol_server):
    refused = pytest.raises(InvalidRequest, match="chat template does not show tools")
    for path, body in (
        (CHAT, {"messages": FRANCE, "tools": [WEATHER]}),
        ("/tokenize", {"messages": FRANCE, "tools": [WEATHER]}),
        ("/v1/responses", {"input": "Rain?", "tools": [{"type": "function", "name": "weather"}]}),
        ("/v1/messages", {"messages": FRANCE, "tools": [{"name": "weather"}], "max_tokens": 2}),
    ):
        with refused:
            route(smol_server, path, **body)
    with refused, Generator.connect(smol_server.url) as llm:
        llm.chat(FRANCE, tools=[WEATHER])
