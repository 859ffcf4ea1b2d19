"""Makes all of a conversation in OpenAI's chat form reach the chat template, or refuses it."""

import json
from typing import Any

from podllm.errors import InvalidRequest
from podllm.fields.casts import show
from podllm.fields.values import json_or_text
from podllm.jobs.prompts import Message
from podllm.jobs.texts import objects
from podllm.jobs.unread import FOR_THE_MODEL, refuse_unread, unsupported

_READ = {"role", "content", "name", "tool_call_id", "reasoning_content"}
_READ |= {"tool_calls", "reasoning", "refusal"}
_ADVICE = {
    **dict.fromkeys(
        ("images", "image", "image_url", "audio", "audios", "videos", "files", "attachments"),
        FOR_THE_MODEL["images"],
    ),
    "function_call": "Send it in tool_calls.",
    "thinking": "Send it as reasoning.",
    "prefix": "Set continue_final_message, and set add_generation_prompt to false.",
}


def settle_messages(messages: list[Any], *, shows_calls: bool) -> list[Any]:
    """Return the messages as vLLM reads them in full. It refuses what is malformed."""
    return [
        _settle(message, f"messages[{at}]", shows_calls) if isinstance(message, dict) else message
        for at, message in enumerate(messages)
    ]


def as_object_text(arguments: Any) -> Any:
    """Wrap an earlier call's arguments if they are no JSON object, which vLLM would blank."""
    if arguments and isinstance(arguments, str) and not isinstance(json_or_text(arguments), dict):
        return json.dumps({"arguments": arguments})
    return arguments


def call_as_text(name: object, arguments: object) -> str:
    """Write an earlier call for a chat template that has no place for one."""
    values = json_or_text(arguments) if isinstance(arguments, str) else arguments
    return json.dumps({"name": name, "arguments": values}, ensure_ascii=False)


def _settle(message: Message, path: str, shows_calls: bool) -> Message:
    role, content = message.get("role"), message.get("content")
    given = {name: value for name, value in message.items() if value is not None}
    if calls := message.get("tool_calls"):
        given.pop("function_call", None)  # Some clients keep both forms of a call.
    refuse_unread(given, _READ, _ADVICE, path)
    if role == "user" and "content" not in message:
        raise InvalidRequest(f"{path} needs a content, and has {show(list(message))}", path)
    if calls and role != "assistant":
        raise InvalidRequest(f"{path} has tool_calls, so its role must be assistant", path)
    if any(part.get("type") == "text" and "text" not in part for part in objects(content)):
        raise InvalidRequest(f"{path} has a part of type text with no field text", path)
    if isinstance(calls, list):
        message = message | {"tool_calls": [_settle_call(call, path) for call in calls]}
    if "reasoning_content" in given and "reasoning" not in given:  # /tokenize reads only this name.
        message = message | {"reasoning": given["reasoning_content"]}
    unshown = [] if shows_calls else objects([call.get("function") for call in objects(calls)])
    added: list[Any] = [message.get("refusal")]
    added += [call_as_text(one.get("name"), one.get("arguments")) for one in unshown]
    if any(added):
        own, texts = (content, added) if isinstance(content, list) else ([], [content, *added])
        parts = [{"type": "text", "text": text} for text in texts if text]
        message = message | {"content": [*own, *parts]}
    return message


def _settle_call(call: Any, path: str) -> Any:
    match call:
        case {"type": kind} if kind not in (None, "function"):
            raise unsupported(f"{path}.tool_calls", kind, "Send the calls of functions.")
        case {"function": {"arguments": arguments} as function}:
            return {**call, "function": {**function, "arguments": as_object_text(arguments)}}
    return call
