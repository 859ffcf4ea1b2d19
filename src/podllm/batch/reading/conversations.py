"""Conversations as data sets store them: OpenAI's turns, ShareGPT's and MT-bench's."""

import json
import re
from itertools import groupby
from typing import Any

from podllm.batch.reading.columns import folded
from podllm.errors import InvalidRequest
from podllm.fields.casts import show
from podllm.fields.values import json_or_text

Turn = dict[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_SPEAKERS = {
    "system": "system",
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "assistant", "chatgpt", "bard", "bing", "model"), "assistant"),
    **dict.fromkeys(("observation", "tool", "function_response", "tool_response"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
}
_MEDIA_TYPES = ("image", "audio", "video")
MEDIA_MARK = re.compile(rf"(<(?:{'|'.join(_MEDIA_TYPES)})(?: ?\d+)?>)")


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
    turns, unanswered = [_read_turn(turn) for turn in value], []
    for number, turn in enumerate(turns):
        if turn["role"] == "call":
            calls = _read_calls(turn.get("content"), number)
            turns[number] = {"role": "assistant", "content": "", "tool_calls": calls}
            unanswered = [call["id"] for call in calls]
        elif turn["role"] == "tool" and unanswered:
            turn.setdefault("tool_call_id", unanswered.pop(0))
    return turns


def read_tools(cell: Any) -> list[dict[str, Any]] | None:
    """Read tools in OpenAI's form, or as ShareGPT's bare functions. None where they are neither."""
    tools = json_or_text(cell) if isinstance(cell, str) else cell
    if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        return None
    return [
        {"type": "function", "function": tool} if "name" in tool and "type" not in tool else tool
        for tool in tools
    ]


def text_of(prompt: Any) -> str:
    """Return a text, or the texts of a conversation's turns."""
    if isinstance(prompt, dict):
        return text_of(prompt.get("content", prompt.get("text")))
    if isinstance(prompt, list):
        return "\n\n".join(map(text_of, prompt))
    return prompt if isinstance(prompt, str) else ""


def starts_with(cell: Any, question: Any) -> bool:
    """Whether a cell holds a conversation whose first user turn is this text."""
    turns = read_turns(cell) if isinstance(cell := from_cell(cell), list) else []
    first = next((turn for turn in turns if turn["role"] == "user"), None)
    return first is not None and text_of(first).strip() == text_of(question).strip()


def as_content(pieces: list[Any]) -> list[Any]:
    """Make a message's parts of texts and media."""
    parts: list[Any] = []
    for is_text, some in groupby(pieces, lambda piece: isinstance(piece, str)):
        if not is_text:
            parts += some
        elif text := "".join(some).strip():
            parts.append({"type": "text", "text": text})
    return parts


def attach(turns: list[Turn], media: list[Any]) -> None:
    """Put media where the turns mark its places, as with `<image>`, or else before the question."""
    asked = [(turn, _pieces(turn.get("content"))) for turn in turns if turn["role"] == "user"]
    marks = sum(piece is None for _, pieces in asked for piece in pieces)
    if not asked or marks not in (0, len(media)):
        raise InvalidRequest(f"the prompt has {marks} places for media, and the row {len(media)}.")
    if not marks:
        asked[0][1][:0] = [None] * len(media)
    left = iter(media)
    for turn, pieces in asked:
        if None in pieces:
            turn["content"] = as_content([next(left) if one is None else one for one in pieces])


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


def _pieces(content: Any) -> list[Any]:
    """Split a turn's content, with None for each place that is marked for media."""
    if isinstance(content, list):
        return [piece for part in content for piece in _pieces(part)]
    if isinstance(content, dict) and content.get("type") == "text":
        return _pieces(content.get("text") or "")
    if isinstance(content, str):
        return [None if at % 2 else text for at, text in enumerate(MEDIA_MARK.split(content))]
    return [None if isinstance(content, dict) and content.get("type") in _MEDIA_TYPES else content]


def _read_calls(value: Any, turn_number: int) -> list[dict[str, Any]]:
    calls = json_or_text(value) if isinstance(value, str) else value
    read = []
    for number, call in enumerate(calls if isinstance(calls, list) else [calls]):
        if not (isinstance(call, dict) and "name" in call):
            raise InvalidRequest(f"a call must have a name and arguments, got {show(value)}")
        given = call.get("arguments", call.get("parameters", {}))
        text = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
        function = {"name": call["name"], "arguments": text}
        # Mistral's templates take only ids of nine letters and digits.
        call_id = f"call{turn_number:03}{number:02}"
        read.append({"id": call_id, "type": "function", "function": function})
    return read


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
    role = _SPEAKERS.get(role, role)
    return {**turn, "role": role} if role in (*_ROLES, "call") else turn
