"""Every part of a request reaches the prompt, takes effect or is refused, for coding agents too."""

import json

import anthropic
import openai
import pytest

from podllm import InvalidRequest
from podllm.jobs.routes import CHAT, COMPLETIONS, COUNT_TOKENS, MESSAGES, RESPONSES
from podllm.vllm_releases import installed_version
from tests.engine.parsers.families import make_reciting_model
from tests.support.jobs import COUNT, FRANCE, route, run
from tests.support.servers import serve

pytestmark = pytest.mark.engine

THOUGHT, PATCH = "A typo.", "*** Begin Patch"
CALL = ["<tool_call>", "\n<function=apply_patch>\n", "<parameter=input>\n", PATCH]
CALL += ["\n</parameter>\n", "</function>\n", "</tool_call>"]
SCHEMA = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A model that has a token for each byte of the prompt, and always calls `apply_patch`."""
    phrases = [THOUGHT, "</think>", *CALL, "<|im_end|>"]
    folder = make_reciting_model(tmp_path_factory.mktemp("patching"), "qwen3.5", phrases)
    names = {"MODEL_NAME": folder, "SERVED_MODEL_NAME": "coder"}
    with serve(**names, REASONING_PARSER="auto", MAX_MODEL_LEN=2048) as server:
        yield server


def prompt_tokens(server, path, body):
    if path == RESPONSES:
        return route(server, path, **body, max_output_tokens=1, temperature=0)["usage"][
            "input_tokens"
        ]
    if path == "native":
        return run(server, body | {"max_tokens": 1, "temperature": 0})[0]["usage"]["input"]
    if path == CHAT:
        return route(server, "/tokenize", **body)["count"]
    return route(server, COUNT_TOKENS, **body)["input_tokens"]


def assert_marks_reach_the_prompt(server, path, body):
    """Each `@` of the body is made longer, and the prompt has to grow by exactly as much."""
    text = json.dumps(body)
    longer = json.loads(text.replace("@", "@@"))
    grown = prompt_tokens(server, path, longer) - prompt_tokens(server, path, body)
    assert grown == text.count("@") > 0


def turn(role, *blocks, **fields):
    return {"role": role, "content": list(blocks), **fields}


def text(kind="text"):
    return {"type": kind, "text": "@"}


def result(*blocks, **fields):
    return {"type": "tool_result", "tool_use_id": "t1", "content": list(blocks), **fields}


def chat_call(arguments):
    function = {"name": "look", "arguments": arguments}
    return {"id": "c1", "type": "function", "function": function}


USE = {"type": "tool_use", "id": "t1", "name": "look", "input": {"at": "@"}}
DOCUMENT = {"type": "document", "title": "@", "context": "@"}
DOCUMENT["source"] = {"type": "text", "media_type": "text/plain", "data": "@"}
IN_PARTS = {"type": "document", "source": {"type": "content", "content": [text(), text()]}}
FOUND = {"type": "search_result", "source": "@", "title": "@", "content": [text(), text()]}
PDF = {
    "type": "document",
    "source": {"type": "base64", "media_type": "application/pdf", "data": ""},
}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": 'start: "@"'}
PATCH_TOOL = {"type": "custom", "name": "apply_patch", "description": "@", "format": GRAMMAR}
FUNCTION = {"type": "function", "name": "shell", "description": "@", "parameters": SCHEMA}
EARLIER_CHAT = [
    turn("system", text(), text()),
    turn("developer", text()),
    turn("user", text(), text()),
    turn("assistant", text(), {"type": "refusal", "refusal": "@"}, reasoning_content="@"),
    {"role": "assistant", "content": None, "refusal": "@"},
    {"role": "assistant", "tool_calls": [chat_call('{"at": "@"}'), chat_call('{"cut off @')]},
    turn("tool", text(), text(), tool_call_id="c1"),
]
MARKED = {
    "chat": (CHAT, {"messages": EARLIER_CHAT}),
    "native": ("native", {"messages": EARLIER_CHAT}),
    "documents": (MESSAGES, {"messages": [turn("user", DOCUMENT, IN_PARTS, FOUND, text())]}),
    "documents in a result": (
        MESSAGES,
        {
            "messages": [
                *FRANCE,
                turn("assistant", USE),
                turn("user", result(DOCUMENT, IN_PARTS, FOUND, text(), is_error=True)),
            ]
        },
    ),
    "examples of a tool": (
        MESSAGES,
        {
            "messages": FRANCE,
            "tools": [{"name": "a", "input_schema": SCHEMA, "input_examples": [{"input": "@"}]}],
        },
    ),
    "an answer in parts": (
        RESPONSES,
        {
            "input": [
                *FRANCE,
                {"type": "reasoning", "content": [text("reasoning_text")] * 2, "summary": []},
                turn("assistant", text("output_text"), text("output_text"), type="message"),
                *FRANCE,
                {"type": "reasoning", "summary": [text("summary_text")] * 2},
                turn("assistant", text("input_text"), {"type": "refusal", "refusal": "@"}),
                {"type": "function_call", "call_id": "c1", "name": "a", "arguments": '{"cut @'},
                {"type": "function_call_output", "call_id": "c1", "output": [text("input_text")]},
            ]
        },
    ),
    "tools in the input": (
        RESPONSES,
        {
            "tools": [PATCH_TOOL],
            "input": [
                {"type": "additional_tools", "role": "developer", "tools": [FUNCTION]},
                *FRANCE,
            ],
        },
    ),
}


@pytest.mark.parametrize(("path", "body"), MARKED.values(), ids=MARKED)
def test_every_text_reaches_the_prompt(server, path, body):
    assert_marks_reach_the_prompt(server, path, body)


def test_what_changes_the_prompt_takes_effect(server):
    def count(path, **body):
        return prompt_tokens(server, path, body)

    def with_result(**fields):
        turns = [*FRANCE, turn("assistant", USE), turn("user", result(text(), **fields))]
        return count(MESSAGES, messages=turns)

    assert with_result(is_error=True) == with_result(status="failed") > with_result(is_error=False)

    plain, note = count(MESSAGES, messages=FRANCE * 2), turn("system", text())
    once = note | {"clear_at": "next_user_message"}
    assert count(MESSAGES, messages=[*FRANCE, once, *FRANCE]) == plain
    assert count(MESSAGES, messages=[*FRANCE, *FRANCE, once]) > plain

    for path in (CHAT, MESSAGES):
        off = count(path, messages=FRANCE, chat_template_kwargs={"enable_thinking": False})
        assert count(path, messages=FRANCE, enable_thinking=False) == off
        assert off > count(path, messages=FRANCE)

    choice = {"type": "allowed_tools", "mode": "auto", "tools": [FUNCTION]}
    narrowed = count(RESPONSES, input="Hi", tools=[FUNCTION, PATCH_TOOL], tool_choice=choice)
    assert narrowed == count(RESPONSES, input="Hi", tools=[FUNCTION])


def test_a_tool_search_is_shown_where_vllm_can_and_refused_elsewhere(server):
    search = {"type": "tool_search", "execution": "client", "description": "@"}
    nested = {"type": "namespace", "name": "files", "description": "", "tools": [PATCH_TOOL]}
    for tool, kind in ((search, "tool_search"), (nested, "custom")):
        body = {"input": "Hi", "tools": [tool]}
        if installed_version() == "0.32.0":
            with pytest.raises(InvalidRequest, match=f'of type "{kind}"'):
                prompt_tokens(server, RESPONSES, body)
        else:
            assert_marks_reach_the_prompt(server, RESPONSES, body)


FILE = {"type": "file", "file": {"file_id": "file_1"}}
CUSTOM = {"type": "custom", "custom": {"name": "edit", "input": "x"}}
ALLOWED = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": []}}
PICTURED = [{"role": "user", "content": "What is this?", "images": ["aGk="]}]


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        (MESSAGES, {"messages": [turn("user", result(PDF))]}, r"content\[0\].*PDF"),
        *(
            (
                MESSAGES,
                {"messages": [turn("system", {"type": "tool_addition", "tool": tool})]},
                "mcp",
            )
            for tool in ({"type": "mcp_tool_reference"}, {"type": "mcp_toolset_reference"})
        ),
        (RESPONSES, {"conversation": "conv_1"}, "conversation"),
        (RESPONSES, {"prompt": {"id": "pmpt_1"}}, "prompt"),
        (RESPONSES, {"tools": [FUNCTION, {"type": "web_search"}]}, r"tools\[1\].*web_search"),
        (CHAT, {"extra_body": {"structured_outputs": {"choice": ["yes"]}}}, "extra_body"),
        (CHAT, {"max_token": 5}, "Is it max_tokens"),
        (CHAT, {"topP": 0.5}, "Is it top_p"),
        (CHAT, {"system": "Be brief."}, "system is not read"),
        (CHAT, {"messages": PICTURED}, "images is not read"),
        (CHAT, {"messages": [turn("user", FILE)]}, "file"),
        (
            CHAT,
            {"messages": [*FRANCE, {"role": "assistant", "tool_calls": [CUSTOM]}]},
            "tool_calls",
        ),
        (CHAT, {"tools": [CUSTOM]}, "tools"),
        (CHAT, {"tools": [chat_call("")], "tool_choice": ALLOWED}, "tool_choice"),
        ("native", {"messages": PICTURED}, "images is not read"),
        ("native", {"system": "Be brief."}, "system is not read"),
    ],
)
def test_what_would_be_lost_is_refused_by_name(server, path, fields, named):
    body = {"input": "Hi"} if path == RESPONSES else {"messages": FRANCE}
    body |= {"max_tokens": 1} if path == MESSAGES else {}
    with pytest.raises(InvalidRequest, match=named) as caught:
        run(server, body | fields if path == "native" else {"route": path, "body": body | fields})
    assert caught.value.code == 400


def test_labels_and_samplers_that_vllm_lacks_pass(server):
    names = """top_a tfs typical_p typical rep_pen rep_pen_range mirostat_mode mirostat_tau min_keep
        dry_multiplier dry_base xtc_threshold xtc_probability smoothing_factor nsigma top_n_sigma
        epsilon_cutoff eta_cutoff penalty_alpha no_repeat_ngram_size min_length num_beams n_predict
        temperature_last sampler_seed truncation_length add_bos_token ban_eos_token skew store"""
    passing = dict.fromkeys(names.split(), 1) | {"max_tokens": 1, "temperature": 0}
    passing |= {"metadata": {"a": "b"}, "grammar": "", "json_schema": {}, "extra_body": {}}
    assert route(server, COMPLETIONS, prompt="Hi", **passing)["usage"]["completion_tokens"] == 1
    chat = route(server, CHAT, messages=FRANCE, modalities=["text"], **passing)
    assert chat["usage"]["completion_tokens"] == 1


@pytest.mark.parametrize("path", [CHAT, "native", MESSAGES, RESPONSES])
def test_an_earlier_call_is_shown_though_the_template_has_no_place_for_it(smol_server, path):
    def count(words):
        arguments = {"at": "tide" + " tide" * words}
        call = chat_call(json.dumps(arguments))
        turns = {
            MESSAGES: turn("assistant", USE | {"input": arguments}),
            RESPONSES: {"type": "function_call", "call_id": "c1", **call["function"]},
        }
        said = turns.get(path, {"role": "assistant", "tool_calls": [call]})
        body = {"input" if path == RESPONSES else "messages": [*FRANCE, said, *FRANCE]}
        return prompt_tokens(smol_server, path, body)

    assert count(3) - count(0) == 3


def test_a_last_assistant_message_is_continued(smol_server):
    turns = [*FRANCE, {"role": "assistant", "content": "The capital of France is"}]
    body = {"messages": turns, "max_tokens": 1, "temperature": 0}
    assert route(smol_server, MESSAGES, **body)["content"][0]["text"] == " Paris"
    open_turn = {"continue_final_message": True, "add_generation_prompt": False}
    counted = prompt_tokens(smol_server, CHAT, {"messages": turns} | open_turn)
    assert prompt_tokens(smol_server, MESSAGES, {"messages": turns}) == counted


@pytest.mark.parametrize("max_tokens", [2047, 32000])
@pytest.mark.parametrize("use_openai_format", [False, True])
def test_truncation_spares_a_prompt_that_fits(smol_server, max_tokens, use_openai_format):
    job = {"prompt": COUNT, "temperature": 0, "stop": " ", "use_openai_format": use_openai_format}
    (whole,) = run(smol_server, job)
    (cut,) = run(smol_server, job | {"truncate_prompt_tokens": -1, "max_tokens": max_tokens})
    name = "prompt_tokens" if use_openai_format else "input"
    assert cut["usage"][name] == whole["usage"][name] > 1


def test_a_conversation_in_claude_codes_shapes(server):
    cached = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
    schema = SCHEMA | {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    thinking = {"type": "thinking", "thinking": "@", "signature": ""}
    body = {
        "model": "coder",
        "system": [{"type": "text", "text": "x-anthropic-billing-header: cch=1;"}, text() | cached],
        "tools": [
            {"name": name, "description": "@", "input_schema": schema}
            for name in ("Bash", "apply_patch")
        ],
        "messages": [
            turn("user", text(), text()),
            {"role": "system", "content": "@"},
            turn("assistant", thinking, text(), USE, USE | {"id": "t2"}),
            turn("user", result(content="@", is_error=True), result(text(), tool_use_id="t2")),
        ],
        "thinking": {"type": "adaptive", "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high"},
    }
    assert_marks_reach_the_prompt(server, MESSAGES, body)

    with anthropic.Anthropic(base_url=server.url, auth_token="none") as client:
        options = {"betas": ["claude-code-20250219"], "metadata": {"user_id": "someone"}}
        with client.beta.messages.stream(**body, **options, max_tokens=32000) as stream:
            answer = stream.get_final_message()
        thought, use = answer.content
        assert (thought.thinking, answer.stop_reason) == (THOUGHT, "tool_use")
        assert (use.name, use.input) == ("apply_patch", {"input": PATCH})

        blocks = [block.to_dict() for block in answer.content]
        body["messages"] += [
            turn("assistant", *blocks),
            turn("user", result(text(), tool_use_id=use.id) | cached),
        ]
    assert_marks_reach_the_prompt(server, MESSAGES, body)


def test_claude_codes_thinking_budget_needs_no_reasoning_parser(smol_server):
    body = {"messages": FRANCE, "temperature": 0, "stop_sequences": [" "], "max_tokens": 2000}
    thinking = {"type": "enabled", "budget_tokens": 1999}
    assert route(smol_server, MESSAGES, **body, thinking=thinking)["content"][0]["text"] == "The"


def test_a_conversation_in_codexs_shapes(server):
    def said(role, kind="input_text"):
        return turn(role, text(kind), text(kind), type="message")

    docs = {"type": "namespace", "name": "mcp__docs", "description": "", "tools": [FUNCTION]}
    body = {
        "model": "coder",
        "instructions": "@",
        "input": [
            said("developer"),
            said("user"),
            {
                "type": "reasoning",
                "summary": [],
                "content": [text("reasoning_text")],
                "encrypted_content": None,
            },
            said("assistant", "output_text") | {"phase": "commentary"},
            {"type": "function_call", "name": "shell", "call_id": "c1", "arguments": '{"a": "@"}'},
            {"type": "function_call_output", "call_id": "c1", "output": "@"},
            said("developer"),
        ],
        "tools": [FUNCTION | {"strict": False}, PATCH_TOOL, docs],
        "tool_choice": "auto",
        "parallel_tool_calls": False,
        "reasoning": {"effort": "medium", "summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "thread-1",
        "text": {"verbosity": "low"},
    }
    labels = {"client_metadata": {"session_id": "1"}}
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        events = list(client.responses.create(**body, stream=True, extra_body=labels))
    # Codex takes each item from its own event, and retries a stream that does not complete.
    thought, call = (one.item for one in events if one.type == "response.output_item.done")
    assert (thought.content[0].text, events[-1].type) == (THOUGHT, "response.completed")
    assert (call.type, call.name, call.input) == ("custom_tool_call", "apply_patch", PATCH)

    body["input"] += [
        thought.to_dict(),
        call.to_dict() | {"input": "@"},
        {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "@"},
    ]
    assert_marks_reach_the_prompt(server, RESPONSES, body | labels)
