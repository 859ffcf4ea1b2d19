"""Refuses `tools` that vLLM would lose without a word."""

from typing import Any

from podllm.errors import InvalidRequest
from podllm.jobs.engine_protocol import ModelInfo
from podllm.jobs.routes import CHAT, MESSAGES, RESPONSES

_FORCING = ("required", "any", "function", "tool", "custom")
"""The kinds of `tool_choice` that force a call, in OpenAI's and Anthropic's words."""


def check_tools(route: str, body: dict[str, Any], model: ModelInfo) -> None:
    accepted = model.routes[route]
    choice = body.get("tool_choice") if "tool_choice" in accepted else None
    kind = choice.get("type", "function") if isinstance(choice, dict) else choice
    if not body.get("tools") or "tools" not in accepted or kind == "none":
        return
    # A forced call is a constraint, which holds the model to the tools that it was not shown.
    constrained = kind in _FORCING and model.parses_tools
    if not (model.shows_tools or constrained or _brings_template(body, accepted)):
        raise InvalidRequest(
            f"tools cannot be used with {model.names[0]}: its chat template does not show tools "
            "to the model. Leave them out, or start the worker with a CHAT_TEMPLATE that does.",
            "tools",
        )
    if route in (CHAT, MESSAGES, RESPONSES) and not model.parses_tools:
        raise InvalidRequest(
            f"tools cannot be called on this worker: it has no tool parser for {model.names[0]}. "
            "Set TOOL_CALL_PARSER there, and leave ENABLE_AUTO_TOOL_CHOICE unset.",
            "tools",
        )


def _brings_template(body: dict[str, Any], accepted: frozenset[str]) -> bool:
    return "chat_template" in accepted and bool(body.get("chat_template"))
