"""Makes a request's `tools` and older `functions` reach the model, or refuses them."""

import copy
from typing import Any

from podllm.errors import InvalidRequest
from podllm.fields.casts import show
from podllm.jobs.engine_protocol import ModelInfo
from podllm.jobs.routes import CHAT, MESSAGES, RESPONSES

Body = dict[str, Any]

_FORCING = ("required", "any", "function", "tool", "custom")
"""The kinds of `tool_choice` that force a call, in OpenAI's and Anthropic's words."""
_SCHEMA_KEYS = {"parameters", "input_schema"}


def settle_tools(body: Body, route: str, model: ModelInfo) -> bool:
    """Refuse tools that vLLM would lose. Return whether the caller reads `function_call`."""
    calls_function = route == CHAT and _functions_to_tools(body)
    if not (problem := _why_unusable(body, route, model)):
        if route in (CHAT, MESSAGES, RESPONSES) and forces_call(body):
            _make_strict(body)
        return calls_function
    if calls_function:
        raise InvalidRequest(f"functions are sent on as tools, and {problem}", "functions")
    raise InvalidRequest(problem, "tools")


def forces_call(body: Body) -> bool:
    choice = body.get("tool_choice")
    kind = choice.get("type", "function") if isinstance(choice, dict) else choice
    return bool(body.get("tools")) and kind in _FORCING


def functions_of(body: Body) -> list[Body]:
    """Return each tool that has a schema, in any route's form, without the chat route's wrapper."""
    tools = body["tools"] if isinstance(body.get("tools"), list) else []
    found = (tool.get("function", tool) for tool in tools if isinstance(tool, dict))
    return [one for one in found if isinstance(one, dict) and one.keys() & _SCHEMA_KEYS]


def _make_strict(body: Body) -> None:
    """Have vLLM bind the arguments. Without `strict`, it binds only the tool's name."""
    body["tools"] = copy.deepcopy(body["tools"])  # They may be an in-process caller's own.
    for function in functions_of(body):
        function["strict"] = True


def _why_unusable(body: Body, route: str, model: ModelInfo) -> str | None:
    accepted = model.routes[route]
    choice = body.get("tool_choice") if "tool_choice" in accepted else None
    kind = choice.get("type", "function") if isinstance(choice, dict) else choice
    if not body.get("tools") or "tools" not in accepted or kind == "none":
        return None
    # A forced call is a constraint, which holds the model to the tools that it was not shown.
    constrained = kind in _FORCING and model.parses_tools
    brings_template = "chat_template" in accepted and body.get("chat_template")
    if not (model.shows_tools or constrained or brings_template):
        return (
            f"tools cannot be used with {model.names[0]}: its chat template does not show tools "
            "to the model. Leave them out, or start the worker with a CHAT_TEMPLATE that does."
        )
    if route in (CHAT, MESSAGES, RESPONSES) and not model.parses_tools:
        return (
            f"tools cannot be called on this worker: it has no tool parser for {model.names[0]}. "
            "Set TOOL_CALL_PARSER there, and leave ENABLE_AUTO_TOOL_CHOICE unset."
        )
    return None


def _functions_to_tools(body: Body) -> bool:
    """Rewrite `functions`, which vLLM does not read, as `tools`. Return whether there were any."""
    if isinstance(messages := body.get("messages"), list):
        body["messages"] = _with_tool_calls(messages)
    functions, choice = body.pop("functions", []), body.pop("function_call", "auto")
    if functions == [] and choice in ("auto", "none"):
        return False
    if body.get("tools") or "tool_choice" in body:
        raise InvalidRequest(
            "functions and function_call are the older form of tools and tool_choice. "
            "Give only one form.",
            "functions",
        )
    if not (functions and isinstance(functions, list) and all(map(_is_named, functions))):
        wanted = "functions must be a list of objects with a name"
        raise InvalidRequest(f"{wanted}, got {show(functions)}", "functions")
    if choice not in ("auto", "none") and not _is_named(choice):
        wanted = "function_call must be auto, none or an object with a name"
        raise InvalidRequest(f"{wanted}, got {show(choice)}", "function_call")
    body["tools"] = list(map(_as_tool, functions))
    body["tool_choice"] = _as_tool(choice) if _is_named(choice) else choice
    body["parallel_tool_calls"] = False  # An answer has room for one call.
    return True


def _is_named(value: object) -> bool:
    return isinstance(value, dict) and isinstance(value.get("name"), str)


def _as_tool(function: Body) -> Body:
    return {"type": "function", "function": function}


def _with_tool_calls(messages: list[Any]) -> list[Any]:
    """Rewrite earlier calls and their results, which the old form pairs by their order."""
    converted, call_id = [], None
    for position, message in enumerate(messages):
        fields = message if isinstance(message, dict) else {}
        if fields.get("function_call") and not fields.get("tool_calls"):
            call_id = f"call{position:05}"  # Mistral's templates want nine letters and digits.
            message = dict(fields)
            message["tool_calls"] = [{"id": call_id, **_as_tool(message.pop("function_call"))}]
        elif call_id and fields.get("role") == "function":
            message = fields | {"role": "tool", "tool_call_id": call_id}
        converted.append(message)
    return converted
