"""Rewrites a `/v1/responses` body into the items that vLLM puts in the prompt, or refuses it."""

from typing import Any

from podllm.errors import InvalidRequest
from podllm.fields.casts import show
from podllm.jobs.conversation import as_object_text, call_as_text
from podllm.jobs.engine_protocol import ModelInfo
from podllm.jobs.texts import objects
from podllm.jobs.unread import FOR_THE_MODEL, STATELESS, refuse_unread, unsupported

Item = dict[str, Any]

_ITEMS = "a message, reasoning, or the call or output of a function or a custom tool"
_IN_A_MESSAGE = {"images": FOR_THE_MODEL["images"], "tool_calls": "Send function_call items."}


def settle_responses(body: dict[str, Any], model: ModelInfo) -> None:
    """Rewrite the input and the tools. The route refuses what is malformed."""
    if body.get("previous_input_messages") and not model.uses_harmony:
        name = "previous_input_messages"
        raise InvalidRequest(f"{name} is read only for gpt-oss. Put them in input.", name)
    added = []
    if isinstance(items := body.get("input"), list):
        body["input"] = []
        for at, item in enumerate(items):
            match item:
                case {"type": "additional_tools", "tools": list(tools)}:
                    added += _tools(tools, f"input[{at}].tools", model)
                case {"type": "function_call" | "custom_tool_call"} if not model.shows_calls:
                    text = call_as_text(item.get("name"), item.get("arguments", item.get("input")))
                    said = {"role": "assistant", "content": text}
                    body["input"] += [_item(one, f"input[{at}]", model) for one in (said, item)]
                case dict():
                    body["input"].append(_item(item, f"input[{at}]", model))
                case _:
                    body["input"].append(item)
    if isinstance(tools := body.get("tools", []), list) and (tools or added):
        body["tools"] = _latest([*_tools(tools, "tools", model), *added])
    _settle_choice(body)


def _item(given: Item, path: str, model: ModelInfo) -> Item:
    item = {name: value for name, value in given.items() if value is not None}
    match kind := item.get("type", "message" if "role" in item else "item_reference"):
        case "message":
            refuse_unread(item, ("role", "content"), _IN_A_MESSAGE, path)
            content, path = item.get("content"), f"{path}.content"
            if item.get("role") == "assistant":  # vLLM would read only its first part.
                part = {"type": "output_text", "text": _parts(content or "", path)}
                return item | {"type": kind, "content": [part]}
            images = item.get("role") == "user" and not model.uses_harmony
            return item | {"content": _parts(content, path, images=images)}
        case "reasoning" if "encrypted_content" not in item:
            text = _parts(item.get("content") or item.get("summary", ""), f"{path}.content")
            parts = [{"type": "reasoning_text", "text": text}] if text else []
            return item | {"content": parts, "summary": []}
        case "reasoning":
            raise unsupported(path, kind, "Only OpenAI can read its encrypted_content.")
        case "function_call":
            return item | {"arguments": as_object_text(item.get("arguments"))}
        case "function_call_output" | "custom_tool_call_output":
            output = _parts(item.get("output"), f"{path}.output", images=not model.uses_harmony)
            return item | {"output": output}
        case "custom_tool_call":
            return item
        case "tool_search_call" | "tool_search_output" if "tool_search" in model.tool_types:
            return item
    raise unsupported(path, kind, STATELESS if kind == "item_reference" else f"Send {_ITEMS}.")


def _parts(content: Any, path: str, *, images: bool = False) -> Any:
    """Return a content as one text or, if it has images, as input parts."""
    if not isinstance(content, list):
        return content
    parts: list[Item] = []
    for at, part in enumerate(content):
        match part:
            case {"text": str(text)} | {"refusal": str(text)}:
                parts.append({"type": "input_text", "text": text})
            case {"type": "input_image", "image_url": str()} if images:
                parts.append({**part, "detail": part.get("detail") or "auto"})
            case _:
                kind = part.get("type") if isinstance(part, dict) else None
                wanted = (
                    "Send text" + ", or an input_image with an image_url, not a file_id" * images
                )
                raise unsupported(f"{path}[{at}]", kind, f"{wanted}.")
    if all(part["type"] == "input_text" for part in parts):
        return "\n".join(part["text"] for part in parts)
    return parts


def _tools(tools: list[Any], path: str, model: ModelInfo, *, nested: bool = False) -> list[Item]:
    usable = model.tool_types
    if nested:  # The release that can search for tools is the first to show a nested custom one.
        usable = ("function", "custom") if "tool_search" in usable else ("function",)
    settled = []
    for at, tool in enumerate(tools):
        kind = tool.get("type") if isinstance(tool, dict) else None
        if kind not in usable or (kind == "tool_search" and tool.get("execution") != "client"):
            advice = f"Leave it out. These can, if your program runs them: {', '.join(usable)}."
            raise unsupported(f"{path}[{at}]", kind, advice)
        match tool:
            case {"type": "namespace", "tools": list(members)}:
                tool = {**tool, "tools": _tools(members, f"{path}[{at}].tools", model, nested=True)}
            case {"format": {"type": "grammar", "syntax": syntax, "definition": definition}}:
                shown = f"Write its input in this {syntax} grammar:\n{definition}"
                description = f"{tool.get('description') or ''}\n\n{shown}".lstrip()
                tool = {**tool, "description": description, "format": {"type": "text"}}
        settled.append(tool)
    return settled


def _latest(tools: list[Item]) -> list[Item]:
    """Keep the last definition of each name, and join the members of a namespace."""
    by_name: dict[str, Item] = {}
    for at, tool in enumerate(tools):
        name = f"{tool['type']} {tool.get('name', at)}"
        if name in by_name and tool["type"] == "namespace":
            members = [*objects(by_name[name].get("tools")), *objects(tool.get("tools"))]
            tool = tool | {"tools": _latest(members)}
        by_name[name] = tool
    return list(by_name.values())


def _settle_choice(body: dict[str, Any]) -> None:
    """Apply `allowed_tools` by offering only those, and refuse the choice of a built-in tool."""
    match body.get("tool_choice"):
        case {"type": "allowed_tools", "mode": mode, "tools": list(allowed)}:
            offered = {str(tool.get("name")): tool for tool in objects(body.get("tools"))}
            names = dict.fromkeys(str(tool.get("name")) for tool in objects(allowed))
            if missing := [name for name in names if name not in offered]:
                message = f"tool_choice allows {show(missing[0])}, which is not in tools"
                raise InvalidRequest(message, "tool_choice")
            body |= {"tools": [offered[name] for name in names], "tool_choice": mode}
        case {"type": kind} if kind not in ("function", "custom"):
            raise unsupported("tool_choice", kind, "Choose a function or a custom tool.")
