"""Chat's `functions`, the form that `tools` replaced. vLLM reads and writes only the new one."""

from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from typing import Any

from podllm.errors import InvalidRequest
from podllm.fields.casts import show
from podllm.jobs import sse

Body = dict[str, Any]


def functions_to_tools(body: Body) -> bool:
    """Rewrite a chat's body. Returns whether its caller expects `function_call` in the answer."""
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


@contextmanager
def in_functions_words() -> Iterator[None]:
    try:
        yield
    except InvalidRequest as refusal:
        message = f"functions are sent on as tools, and {refusal.message}"
        raise InvalidRequest(message, "functions") from None


def _is_named(value: object) -> bool:
    return isinstance(value, dict) and isinstance(value.get("name"), str)


def _as_tool(function: Body) -> Body:
    return {"type": "function", "function": function}


def _with_tool_calls(messages: list[Any]) -> list[Any]:
    """Earlier calls and their results, which the old form ties together by their order."""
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


def to_function_call(body: Body) -> None:
    """Rewrite an answer, or one event of it."""
    for choice in body["choices"]:
        message = choice.get("message") or choice.get("delta") or {}
        if calls := message.pop("tool_calls", None):
            message["function_call"] = calls[0].get("function")
        if choice.get("finish_reason") == "tool_calls":
            choice["finish_reason"] = "function_call"


async def function_call_events(events: AsyncGenerator[str, None]) -> AsyncGenerator[str, None]:
    async with aclosing(events):
        async for event in events:
            if "tool_calls" in event:
                to_function_call(data := sse.parse(event))
                event = sse.encode(data, named=False)
            yield event
