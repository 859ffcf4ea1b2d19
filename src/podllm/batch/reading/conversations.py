"""Conversations as data sets store them: OpenAI's turns, ShareGPT's and MT-bench's."""

import json
from typing import Any

from podllm.batch.reading.columns import folded
from podllm.errors import InvalidRequest
from podllm.fields.casts import show

Turn = dict[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_SPEAKERS = {
    "system": "system",
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "assistant", "chatgpt", "bard", "bing", "model"), "assistant"),
}


def from_cell(value: Any) -> Any:
    """Parse a cell that holds a list as JSON text. Any other value passes unchanged."""
    if not (isinstance(value, str) and "".join(value[:40].split()).startswith(("[{", '["', "['"))):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        raise InvalidRequest(f"{show(value)} looks like a conversation, but is not JSON.") from None


def read_turns(value: Any) -> list[Turn]:
    if not (isinstance(value, list) and all(isinstance(turn, dict) for turn in value)):
        raise InvalidRequest(f"messages must be a list of turns, got {show(value)}")
    return [_read_turn(turn) for turn in value]


def unknown_role(turns: list[Turn]) -> Any:
    """Return the first role that a chat template may not know."""
    return next((turn["role"] for turn in turns if turn["role"] not in _ROLES), None)


def take_reference(turns: list[Turn]) -> Any:
    """Remove the answer that a finished conversation ends with, and return it."""
    answer: list[Turn] = []
    while turns and turns[-1].get("role") == "assistant":
        answer.insert(0, turns.pop())
    if len(answer) == 1 and not answer[0].get("tool_calls"):
        return answer[0].get("content")
    return answer or None


def read_questions(value: list[Any]) -> list[Turn] | None:
    """MT-bench's user turns, each of which gets an answer. None where `value` is not those."""
    texts = [v["content"] if isinstance(v, dict) and v.keys() == {"content"} else v for v in value]
    if not all(isinstance(text, str) for text in texts):
        return None
    return [{"role": "user", "content": text} for text in texts]


def from_history(pairs: Any) -> list[Turn]:
    """Make turns of Alpaca's earlier exchanges."""
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise InvalidRequest(f"history must be a list of [question, answer], got {show(pairs)}")
    roles = ("user", "assistant")
    return [
        {"role": r, "content": text} for pair in pairs for r, text in zip(roles, pair, strict=True)
    ]


def _read_turn(turn: Turn) -> Turn:
    """Normalise a turn. A chat template would silently take "User" or "human" for a new role."""
    turn = {folded(key): value for key, value in turn.items()}
    if "role" not in turn and turn.keys() >= {"from", "value"}:
        if (role := _SPEAKERS.get(folded(str(turn["from"])))) is None:
            raise InvalidRequest(f"a turn is from {show(turn['from'])}, not system, human or gpt.")
        return {"role": role, "content": turn["value"]}
    if "role" not in turn:
        raise InvalidRequest(
            f"a turn must have role and content, or from and value, got {show(turn)}"
        )
    role = folded(str(turn["role"]))
    role = {"human": "user", "gpt": "assistant"}.get(role, role)
    return {**turn, "role": role} if role in _ROLES else turn
