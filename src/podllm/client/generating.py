"""Adds a system prompt."""

from collections.abc import Mapping
from typing import Any

from podllm.errors import InvalidRequest


def with_system(prompt: Any, system: str) -> list[Any]:
    """A text or a conversation, as a conversation that has a system turn: its own, else this."""
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    if not (isinstance(prompt, list) and prompt and isinstance(prompt[0], Mapping)):
        message = "A system prompt needs a text or a conversation to go with, not token ids."
        raise InvalidRequest(message, "system")
    has_own = prompt[0].get("role") in ("system", "developer")
    return prompt if has_own else [{"role": "system", "content": system}, *prompt]
