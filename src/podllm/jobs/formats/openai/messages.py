"""Rewrites a `/v1/messages` body into the blocks that vLLM puts in the prompt, or refuses it."""

import json
from collections.abc import Iterator
from typing import Any

from podllm.errors import InvalidRequest
from podllm.fields.casts import OBJECT
from podllm.jobs.conversation import call_as_text
from podllm.jobs.engine_protocol import ModelInfo
from podllm.jobs.texts import objects
from podllm.jobs.unread import FOR_THE_MODEL, refuse_unread, unsupported

Block = dict[str, Any]

_MATERIAL = ("text", "image", "document", "search_result")
_BLOCKS = {
    "system": ("text", "tool_addition", "tool_removal"),
    "user": (*_MATERIAL, "tool_result"),
    "assistant": (*_MATERIAL, "thinking", "tool_use", "tool_result"),
    "tool_result": (*_MATERIAL, "tool_reference"),
    "document": ("text", "image"),
    "search_result": ("text",),
}
"""By role or outer block, the blocks that reach the prompt from there."""
_IN_A_MESSAGE = {"images": FOR_THE_MODEL["images"], "tool_calls": "Send tool_use blocks."}


def settle_anthropic(body: dict[str, Any], model: ModelInfo) -> None:
    """Rewrite the system prompt, the tools and the turns. The route refuses what is malformed."""
    if "system" in body:
        body["system"] = _content(body["system"], "system", "system")
    if isinstance(tools := body.get("tools"), list):
        body["tools"] = [_tool(tool, f"tools[{at}]") for at, tool in enumerate(tools)]
    if not isinstance(given := body.get("messages"), list) or objects(given) != given:
        return
    last_user = max((at for at, one in enumerate(given) if one.get("role") == "user"), default=0)
    messages = body["messages"] = []
    for at, message in enumerate(given):
        path, role = f"messages[{at}]", str(message.get("role"))
        refuse_unread(message, ("role", "content"), _IN_A_MESSAGE, path)
        if config := message.get("output_config"):
            earlier = OBJECT.read("output_config", body.get("output_config", {}))
            body["output_config"] = earlier | OBJECT.read(f"{path}.output_config", config)
        cleared = message.get("clear_at") == "next_user_message" and at < last_user
        if not cleared and (message.get("content") or not config):
            content = _content(message.get("content"), role, f"{path}.content")
            for use in [] if model.shows_calls or role != "assistant" else objects(content):
                if use["type"] == "tool_use":
                    content.append(_text(call_as_text(use.get("name"), use.get("input"))))
            messages.append(message | {"content": content})
    if model.uses_harmony and messages and messages[-1].get("role") == "assistant":
        raise InvalidRequest("This model cannot continue a last assistant message", "messages")


def _tool(tool: Any, path: str) -> Any:
    match tool:
        case {"type": kind} if kind not in (None, "custom"):
            raise unsupported(path, kind, "Declare a tool with a name and an input_schema.")
        case {"input_examples": [_, *_] as examples}:
            shown = f"Examples of its input: {json.dumps(examples, ensure_ascii=False)}"
            return {**tool, "description": f"{tool.get('description') or ''}\n\n{shown}".lstrip()}
    return tool


def _content(content: Any, place: str, path: str) -> Any:
    if not isinstance(content, list) or place not in _BLOCKS:
        return content
    return [new for at, old in enumerate(content) for new in _blocks(old, place, f"{path}[{at}]")]


def _blocks(block: Any, place: str, path: str) -> Iterator[Block]:
    kind = block.get("type") if isinstance(block, dict) else None
    if kind not in _BLOCKS[place]:
        raise unsupported(path, kind, f"In {place} content these can: {', '.join(_BLOCKS[place])}.")
    match block:
        case {"type": "document" | "search_result", "citations": {"enabled": True}}:
            name = f"{path}.citations"
            raise InvalidRequest(f"{name} must be off, since an answer here has none", name)
        case {"type": "document", "source": {"type": "text", "data": str(text)}}:
            yield from _headed(block, ("title", "context"), text, path)
        case {"type": "document", "source": {"type": "content", "content": content}}:
            yield from _headed(block, ("title", "context"), content, f"{path}.source")
        case {"type": "document"}:
            advice = "Send its text, since a PDF or a file cannot be read."
            raise unsupported(f"{path}.source", _source_type(block), advice)
        case {"type": "search_result"}:
            yield from _headed(block, ("title", "source"), block.get("content"), path)
        case {"type": "tool_result"}:
            content = _content(block.get("content"), "tool_result", f"{path}.content")
            if block.get("is_error") or block.get("status") == "failed":
                content = [_text("Error:"), *_as_blocks(content)]
            yield block | {"content": content}
        case {"type": "image", "source": {"url": str()} | {"data": str()}}:
            yield block
        case {"type": "text", "text": str()}:
            yield block
        case {"type": "image"}:
            raise unsupported(f"{path}.source", _source_type(block), "Send base64 data or a url.")
        case {"type": "text"}:
            raise InvalidRequest(f"{path} is of type text, and has no field text", path)
        case {"type": "tool_addition", "tool": {"definition": definition} as change}:
            definition = _tool(definition, f"{path}.tool.definition")
            yield block | {"tool": {**change, "definition": definition}}
        case _:
            yield block


def _headed(block: Block, names: tuple[str, ...], content: Any, path: str) -> Iterator[Block]:
    """Yield a document or a search result as plain blocks, after the fields that describe it."""
    yield from (_text(f"{name.title()}: {block[name]}") for name in names if block.get(name))
    yield from _content(_as_blocks(content), block["type"], f"{path}.content")


def _source_type(block: Block) -> object:
    return source.get("type") if isinstance(source := block.get("source"), dict) else source


def _as_blocks(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [_text(content)] if content else []


def _text(text: Any) -> Block:
    return {"type": "text", "text": text}
