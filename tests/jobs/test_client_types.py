"""Classes every field, block, item and tool that the installed official clients can send.

A name is `owner.field`, where the owner is an object's type or role, or else the field that holds
it. What is read is followed to the prompt by tests/engine/test_whole_requests.py.
"""

from dataclasses import replace
from typing import get_args, get_type_hints

import pytest
from anthropic.types import message_create_params
from anthropic.types.beta import message_create_params as beta_params
from openai.types.chat import completion_create_params
from openai.types.responses import response_create_params
from typing_extensions import is_typeddict
from vllm.entrypoints.anthropic.protocol import AnthropicMessagesRequest
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest

from podllm.jobs.routes import CHAT, MESSAGES, RESPONSES
from tests.support.fake_engine import FACTS
from tests.support.jobs import FRANCE

BODIES = {
    CHAT: [completion_create_params.CompletionCreateParamsStreaming],
    RESPONSES: [response_create_params.ResponseCreateParamsStreaming],
    MESSAGES: [
        message_create_params.MessageCreateParamsStreaming,
        beta_params.MessageCreateParamsStreaming,
    ],
}
MODELS = {
    CHAT: ChatCompletionRequest,
    RESPONSES: ResponsesRequest,
    MESSAGES: AnthropicMessagesRequest,
}
ROUTES = {route: frozenset(model.model_fields) for route, model in MODELS.items()}

READ = {
    CHAT: """
        body.functions body.function_call functions.name functions.description functions.parameters
        function_call.name function_call.arguments
        developer.content system.content user.content assistant.content tool.content
        function.content developer.name system.name user.name assistant.name tool.tool_call_id
        assistant.refusal assistant.tool_calls assistant.function_call text.text refusal.refusal
        image_url.image_url image_url.url input_audio.input_audio input_audio.data
        input_audio.format function.id function.function function.name function.arguments
        function.description function.parameters function.strict json_schema.json_schema
        json_schema.schema json_schema.strict stream_options.include_usage
    """,
    RESPONSES: """
        message.content message.status input_text.text output_text.text refusal.refusal
        input_image.image_url reasoning.content reasoning.summary reasoning.status reasoning.effort
        reasoning_text.text summary_text.text additional_tools.tools
        function_call.name function_call.namespace function_call.arguments function_call.call_id
        function_call_output.output function_call_output.call_id
        custom_tool_call.name custom_tool_call.namespace custom_tool_call.input
        custom_tool_call.call_id custom_tool_call_output.output custom_tool_call_output.call_id
        function.name function.description function.parameters function.strict
        custom.name custom.description custom.format grammar.syntax grammar.definition
        namespace.name namespace.tools allowed_tools.mode allowed_tools.tools
        text.format json_schema.schema json_schema.strict
    """,
    MESSAGES: """
        user.content assistant.content system.content system.clear_at system.output_config
        text.text image.source base64.data base64.media_type url.url
        document.source document.title document.context text.data content.content
        search_result.content search_result.source search_result.title thinking.thinking
        tool_use.id tool_use.name tool_use.input tool_reference.tool_name tool_reference.name
        tool_result.tool_use_id tool_result.content tool_result.is_error tool_result.status
        tool_addition.tool tool_removal.tool tool_definition.definition
        custom.name custom.description custom.input_schema custom.input_examples custom.strict
        output_config.effort output_config.format json_schema.schema enabled.budget_tokens
        tool.name tool.disable_parallel_tool_use any.disable_parallel_tool_use
        auto.disable_parallel_tool_use
    """,
}
"""Besides the body's fields that vLLM's own model has, these reach the prompt or take effect."""

LABELS = """
    cache_control prompt_cache_breakpoint prompt_cache_key prompt_cache_options
    prompt_cache_retention metadata safety_identifier user_profile_id workspace_id billing_policy
    access_programs storage_routing service_tier speed inference_geo store diagnostics betas
    server_timeout_minutes fallbacks fallback_credit_token background_options prediction verbosity
    include_obfuscation detail transformations body.image body.stream_options
    reasoning.context reasoning.experimental reasoning.generate_summary reasoning.mode
    output_config.task_budget display block_binding json_schema.name json_schema.description
    id phase status signature annotations logprobs text.citations text.media_type
    caller async toolset_name allowed_callers defer_loading eager_input_streaming output_schema
    namespace.description function_call_output.name function_call_output.namespace
"""
"""These only tune or label, and pass. A bare name holds for every owner that `READ` leaves out."""


def turn(role, *blocks, **fields):
    return {"role": role, "content": list(blocks), **fields}


DOCUMENT = {"type": "document", "source": {"type": "text", "data": "Nine."}}
CITED = {"citations": {"enabled": True}}
REFUSED = {
    CHAT: {
        "body.audio": {"audio": {"voice": "ash", "format": "wav"}},
        "body.modalities": {"modalities": ["text", "audio"]},
        "body.moderation": {"moderation": {"model": "any"}},
        "body.web_search_options": {"web_search_options": {}},
        "assistant.audio": {"messages": [turn("assistant", audio={"id": "audio_1"})]},
    },
    RESPONSES: {
        "body.background": {"background": True},
        "body.conversation": {"conversation": "conv_1"},
        "body.previous_response_id": {"previous_response_id": "resp_1"},
        "body.context_management": {"context_management": [{"type": "compaction"}]},
        "body.moderation": {"moderation": {"model": "any"}},
        "input_image.file_id": {"input": [turn("user", {"type": "input_image", "file_id": "f"})]},
        "reasoning.encrypted_content": {"input": [{"type": "reasoning", "encrypted_content": "x"}]},
    },
    MESSAGES: {
        "body.container": {"container": "container_1"},
        "body.compaction": {"compaction": {"type": "summarize"}},
        "body.context_management": {"context_management": {"edits": [{"type": "compact"}]}},
        "body.mcp_servers": {"mcp_servers": [{"type": "url", "name": "tides"}]},
        "body.resumption": {"resumption": {"type": "enabled"}},
        "body.thread": {"thread": {"type": "create"}},
        "document.citations": {"messages": [turn("user", DOCUMENT | CITED)]},
        "search_result.citations": {"messages": [turn("user", {"type": "search_result"} | CITED)]},
    },
}
"""Each field that gets a 400, with a body that has it."""

REFUSED_BY_VLLM = {
    CHAT: {"file", "custom", "allowed_tools"},
    RESPONSES: {"body.prompt"},
    MESSAGES: {"mcp_tool_reference", "mcp_toolset_reference"},
}
"""The test on the engine holds these."""

NO_FIELDS = {"text", "json_object", "none", "disabled", "adaptive", "between_tools"}
PLACES = {
    (RESPONSES, "body.input"): lambda one: {"input": [one]},
    (RESPONSES, "message.content"): lambda one: {"input": [turn("user", one)]},
    (RESPONSES, "body.tools"): lambda one: {"tools": [one]},
    (RESPONSES, "body.tool_choice"): lambda one: {"tool_choice": one},
    (RESPONSES, "additional_tools.tools"): lambda one: {
        "input": [{"type": "additional_tools", "tools": [one]}]
    },
    **{
        (RESPONSES, f"{kind}.output"): lambda one, kind=kind: {
            "input": [{"type": kind, "output": [one]}]
        }
        for kind in ("function_call_output", "custom_tool_call_output")
    },
    **{
        (MESSAGES, f"{role}.content"): lambda one, role=role: {"messages": [turn(role, one)]}
        for role in ("user", "assistant", "system")
    },
    (MESSAGES, "tool_result.content"): lambda one: {
        "messages": [turn("user", {"type": "tool_result", "content": [one]})]
    },
    **{
        (MESSAGES, f"{kind}.source"): lambda one, kind=kind: {
            "messages": [turn("user", {"type": kind, "source": one})]
        }
        for kind in ("image", "document")
    },
    (MESSAGES, "body.tools"): lambda one: {"tools": [one]},
    (MESSAGES, "tool_definition.definition"): lambda one: {
        "messages": [turn("system", added({"type": "tool_definition", "definition": one}))]
    },
}
"""How to send an object at each place where some types are refused."""


def added(tool):
    return {"type": "tool_addition", "tool": tool}


def leaves(annotation):
    """The objects and the literal texts that an annotation allows."""
    if is_typeddict(annotation) or isinstance(annotation, str):
        return [annotation]
    return [leaf for member in get_args(annotation) for leaf in leaves(member)]


def survey(route):
    """Return the fields that have no class, and each type that is not read, with its place."""
    read, labels = set(READ[route].split()), set(LABELS.split())
    read |= {f"body.{name}" for name in ROUTES[route]}
    refused = {*REFUSED[route], *REFUSED_BY_VLLM.get(route, ())}
    owners = {name.partition(".")[0] for name in read} | NO_FIELDS
    unclassed, unread, seen = set(), set(), set()
    waiting = [("body", body) for body in BODIES[route]]
    while waiting:
        place, kind = entry = waiting.pop()
        if entry in seen:
            continue
        seen.add(entry)
        fields = get_type_hints(kind)
        tags = leaves(fields.get("type")) or leaves(fields.get("role")) or [place.split(".")[-1]]
        for owner in set(tags) - refused:
            if owner not in owners:
                unread.add((place, owner))
                continue
            for field in fields.keys() - {"type", "role"}:
                name = f"{owner}.{field}"
                if name in read - refused:
                    if field not in ("input_schema", "metadata", "prompt_cache_options"):
                        waiting += [
                            (name, one) for one in leaves(fields[field]) if is_typeddict(one)
                        ]
                elif name not in refused and not {name, field} & labels:
                    unclassed.add(name)
    return unclassed, unread


@pytest.fixture
def send(worker):
    worker.engine.model = replace(FACTS, routes=ROUTES)

    async def refusal(route, fields):
        body = {"input" if route == RESPONSES else "messages": FRANCE} | fields
        return await worker.refusal({"route": route, "body": body})

    return refusal


@pytest.mark.parametrize("route", BODIES)
def test_every_field_of_the_clients_is_classed(route):
    unclassed, _ = survey(route)
    assert unclassed == set()


@pytest.mark.parametrize("route", BODIES)
async def test_every_type_that_is_not_read_is_refused_by_name(send, route):
    _, unread = survey(route)
    assert {(place, kind) for place, kind in unread if (route, place) not in PLACES} == set()
    for place, kind in sorted(unread):
        error = await send(route, PLACES[route, place]({"type": kind}))
        assert (error.code, f'"{kind}"' in error.message) == (400, True), (place, error.message)


@pytest.mark.parametrize(
    ("route", "name"), [(route, name) for route, names in REFUSED.items() for name in names]
)
async def test_a_field_that_would_be_lost_is_refused_by_name(send, route, name):
    error = await send(route, REFUSED[route][name])
    assert (error.code, name.partition(".")[2] in error.message) == (400, True), error.message
