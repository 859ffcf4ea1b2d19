"""Gives a body's fields the names that its route reads, and refuses those that would be lost."""

import logging
from typing import Any

from podllm.errors import InvalidRequest
from podllm.fields.casts import FLAG, OBJECT, show
from podllm.fields.names import Fields
from podllm.jobs import routes
from podllm.jobs.sampling import SAMPLING_NAMES
from podllm.jobs.texts import objects
from podllm.jobs.unread import FOR_THE_MODEL, STATELESS, refuse_unread

logger = logging.getLogger(__name__)

Body = dict[str, Any]

_SAME_FIELD = {
    "max_output_tokens": "max_tokens",
    "stop_sequences": "stop",
    "top_k": "top_n",
    "output_dimension": "dimensions",
    "timestamp_granularities[]": "timestamp_granularities",
}
"""Another API's name, and ours, where the value means the same."""
_SAME_PURPOSE = (
    ("system", "instructions", "system_prompt"),
    ("messages", "input", "prompt"),
    ("reasoning_effort", "reasoning", "thinking", "think"),
    ("response_format", "text", "output_config", "format", "json_schema", "grammar"),
)
"""Of each group, a route that reads a prompt has one."""
_STATEFUL = ("previous_response_id", "background", "conversation", "thread", "resumption")
_ADVICE = {
    **FOR_THE_MODEL,
    **dict.fromkeys(_STATEFUL, STATELESS),
    **dict.fromkeys(("context_management", "compaction"), "Shorten the conversation yourself."),
    **dict.fromkeys(("web_search_options", "mcp_servers", "container"), "Run tools yourself."),
    **dict.fromkeys(("audio", "modalities"), "The answer can only be text."),
    **dict.fromkeys(("tools", "documents", "continue_final_message"), f"{routes.CHAT} reads it."),
    **dict.fromkeys(("moderation", "rank_fields", "include", "chat_template"), "Leave it out."),
    "options": "Put its fields beside the others.",
}


def settle_fields(body: Body, route: str, accepted: frozenset[str]) -> None:
    """Rename what has a place in the route, and refuse the rest unless it only tunes or labels."""
    for other, own in _SAME_FIELD.items():
        if other in body and other not in accepted and own in accepted:
            _put(body, own, body.pop(other), other)
    if "enable_thinking" in body and "chat_template_kwargs" in accepted:
        body["enable_thinking"] = FLAG.read("enable_thinking", body["enable_thinking"])
        _move(body, "enable_thinking", "chat_template_kwargs", "enable_thinking")
    if "output_format" in body and "output_config" in accepted:
        _move(body, "output_format", "output_config", "format")
    if "query" in accepted or "queries" in accepted:
        body |= {name: _as_texts(body[name], name) for name in {"query", "documents"} & {*body}}
    if route in routes.AUDIO:
        _check_timestamps(body)

    advice = dict(_ADVICE)
    for names in _SAME_PURPOSE if route in routes.PROMPT_FIELDS else ():
        meant = next((name for name in names if name in accepted), None)
        instead = f"That route's field is {meant}." if meant else "Leave it out."
        advice |= {name: instead for name in names if meant or name not in advice}
    read = accepted.difference(_STATEFUL)
    if route in routes.GENERATING:  # These are translated or refused later.
        read |= SAMPLING_NAMES | ({"functions", "function_call"} if route == routes.CHAT else set())
    # An empty object turns web search on.
    asked = {k: v or k == "web_search_options" for k, v in body.items() if not _is_idle(k, v)}
    refuse_unread(asked, read, advice, route)
    if unknown := [show(name) for name in asked if name not in read][:20]:
        logger.warning("%s has no field %s; it is passed on unread.", route, ", ".join(unknown))


def _is_idle(name: str, value: Any) -> bool:
    """Whether a field asks for no more than happens without it."""
    match name, value:
        case ("modalities", ["text"]) | ("resumption", {"type": "disabled"}):
            return True
        case "context_management", {"edits": list(edits)}:
            # The chat template decides how much earlier thinking is shown.
            return all(
                str(edit.get("type")).startswith("clear_thinking") for edit in objects(edits)
            )
    return False


def _put(holder: Body, name: str, value: Any, typed: str) -> None:
    both = Fields()
    both.add(name, holder.setdefault(name, value), name)
    both.add(name, value, typed)


def _move(body: Body, typed: str, holder: str, name: str) -> None:
    body[holder] = OBJECT.read(holder, body.get(holder, {}))
    _put(body[holder], name, body.pop(typed), typed)


def _as_texts(value: Any, path: str) -> Any:
    """Replace each `{"text": ...}`, as Cohere's and Jina's clients send it, by its text."""
    match value:
        case list():
            return [_as_texts(one, path) for one in value]
        case {"text": str(text)} if not value.keys() & {"image", "content"}:
            return text
        case dict() if "text" in value or "content" not in value:
            wanted = "must hold texts, or objects with either a text or a content of parts"
            raise InvalidRequest(f"{path} {wanted}, got {show(value)}", path)
    return value


def _check_timestamps(body: Body) -> None:
    name = "timestamp_granularities"
    if (asked := body.get(name)) and asked not in ("segment", ["segment"]):
        wanted = "must be segment, since vLLM does not time words"
        raise InvalidRequest(f"{name} {wanted}, got {show(asked)}", name)
    if asked and body.get("response_format") != "verbose_json":
        raise InvalidRequest(f"{name} needs response_format to be verbose_json", name)
