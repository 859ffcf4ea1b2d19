"""Finds the prompts in each shape of job, and holds the one rule for adding a system prompt."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Literal

from podllm.errors import InvalidRequest
from podllm.fields.casts import to_flag
from podllm.jobs import routes
from podllm.jobs.texts import TextView, objects

Message = dict[str, Any]

_CONVERSATION_FIELDS = {
    routes.CHAT: ("messages", None),
    "/tokenize": ("messages", None),
    routes.RESPONSES: ("input", "instructions"),
    routes.MESSAGES: ("messages", "system"),
    routes.COUNT_TOKENS: ("messages", "system"),
}
"""By route, the field of the turns, and that of the system prompt where it has its own."""
_REASONING = ("thinking", "reasoning", "reasoning_content")
_TEXT_KEYS = ("content", "text", "output", "summary", "refusal", *_REASONING)
_DOCUMENT_KEYS = ("title", "context", "source", "content")
_ROLES = {"developer": "system", "function": "tool", "tool_result": "tool"}
_ROLES |= dict.fromkeys(("function_call_output", "custom_tool_call_output"), "tool")
_ROLES |= dict.fromkeys(_REASONING, "reasoning")
_DEEPEST = 10


class PromptView:
    """One conversation, plain text or list of token ids."""

    def __init__(
        self, holder: Any, key: str | int, index: int, chat: bool = False, system: str | None = None
    ) -> None:
        """`system` is the holder's key for a system prompt, if that stands beside the turns."""
        self._holder, self._key, self._index = holder, key, index
        self._is_chat, self._system_key = chat, system

    @property
    def kind(self) -> Literal["chat", "text", "tokens"]:
        """A `chat` goes through the chat template, and `tokens` have no text to read."""
        if self._is_chat:
            return "chat"
        return "text" if isinstance(self._holder[self._key], str) else "tokens"

    @property
    def texts(self) -> list[TextView]:
        """In order, the system prompt and every part of every turn. A plain text is a `user`'s."""
        if self.kind == "tokens":
            return []
        return [*self._system_beside_turns(), *_texts(self._holder, self._key, "user", self._index)]

    @property
    def messages(self) -> list[Message] | None:
        """A chat's own list of turns, to which `{"role": ..., "content": TEXT}` can be added."""
        if self._is_chat and isinstance(text := self._holder[self._key], str):
            self._holder[self._key] = [user_turn(text)]
        return self._holder[self._key] if self._is_chat else None

    @property
    def has_system(self) -> bool:
        in_turns = self._is_chat and any(map(_is_system, objects(self._holder[self._key])))
        return in_turns or any(one.text for one in self._system_beside_turns())

    def add_system(self, text: str) -> None:
        """Put `text` before any system prompt that is there, or before a plain text."""
        if self.kind == "tokens":
            message = "prompt must be a text, since this worker adds to it, and not token ids."
            raise InvalidRequest(message, "prompt")
        holder, system_key = self._holder, self._system_key
        if not (prompt := holder[self._key]):  # It stays empty, to be refused as such.
            return
        # Many chat templates take only one system prompt, and only as the first turn.
        if _is_system(prompt[0]) and not (system_key and holder.get(system_key)):
            _put_first(prompt[0], "content", text, "input_text" if self._key == "input" else "text")
        elif system_key:
            _put_first(holder, system_key, text, "text")
        elif self._is_chat:
            prompt.insert(0, {"role": "system", "content": text})
        else:
            holder[self._key] = f"{text}\n\n{prompt}"

    def _system_beside_turns(self) -> Iterator[TextView]:
        if self._system_key and self._system_key in self._holder:
            yield from _texts(self._holder, self._system_key, "system", self._index)


def with_system(prompt: Any, text: str, *, default: bool) -> list[Message]:
    """Return a text or a conversation as a new conversation with `text` as its system prompt.

    A `default` yields to the conversation's own. Any other goes before that, in the same turn.
    """
    if not isinstance(prompt, str) and not (isinstance(prompt, list) and objects(prompt[:1])):
        message = "A system prompt needs a text or a conversation to go with, not token ids."
        raise InvalidRequest(message, "system")
    turns = [user_turn(prompt)] if isinstance(prompt, str) else [dict(prompt[0]), *prompt[1:]]
    chat = PromptView([turns], 0, 0, chat=True)
    if not (default and chat.has_system):
        chat.add_system(text)
    return turns


def user_turn(text: str) -> Message:
    return {"role": "user", "content": text}


def _is_system(message: object) -> bool:
    return isinstance(message, dict) and message.get("role") in ("system", "developer")


def _put_first(holder: dict[str, Any], key: str, text: str, part_type: str) -> None:
    content = holder.get(key)
    if not content:
        holder[key] = text
    elif isinstance(content, str):
        holder[key] = f"{text}\n\n{content}"
    elif isinstance(content, list):
        holder[key] = [{"type": part_type, "text": f"{text}\n\n"}, *content]


def _texts(holder: Any, key: Any, role: str, index: int, depth: int = 0) -> Iterator[TextView]:
    value = holder[key]
    if isinstance(value, str):
        yield TextView(holder, key, role, index)
    elif isinstance(value, list) and depth < _DEEPEST:
        for position in range(len(value)):
            yield from _texts(value, position, role, index, depth + 1)
    elif isinstance(value, dict) and depth < _DEEPEST:
        if depth == 1 and role != "system" and isinstance(named := value.get("role"), str):
            role = _ROLES.get(named, named)
        elif isinstance(kind := value.get("type"), str):
            role = _ROLES.get(kind, role)
        is_document = value.get("type") in ("document", "search_result")
        is_plain_source = key == "source" and value.get("type") == "text"
        for name in _DOCUMENT_KEYS if is_document else ("data",) if is_plain_source else _TEXT_KEYS:
            if name in value:
                yield from _texts(value, name, _ROLES.get(name, role), index, depth + 1)


def find_prompts(route: str | None, body: dict[str, Any]) -> list[PromptView]:
    """Return the prompts in a route's body or, with no route, in a native job's input."""
    if route is None:
        return _native_prompts(body)
    if route == routes.COMPLETIONS:
        embedded = [PromptView({"embeds": None}, "embeds", 0)] if body.get("prompt_embeds") else []
        return [*_plain_prompts(body), *embedded]
    field, system = _CONVERSATION_FIELDS.get(route, ("", None))
    is_chat = isinstance(body.get(field), list | str if route == routes.RESPONSES else list)
    return [PromptView(body, field, 0, chat=True, system=system)] if field and is_chat else []


def _native_prompts(job_input: dict[str, Any]) -> list[PromptView]:
    _spell_as_messages(job_input)
    chats = job_input.get("messages")
    if not isinstance(chats, list) or not chats:
        return _plain_prompts(job_input)
    if not isinstance(chats[0], list):
        return [PromptView(job_input, "messages", 0, chat=True)]
    return [
        PromptView(chats, at, at, chat=True) for at, one in enumerate(chats) if type(one) is list
    ]


def _plain_prompts(holder: dict[str, Any]) -> list[PromptView]:
    given = holder.get("prompt")
    if isinstance(given, list) and given and isinstance(given[0], str | list):
        return [PromptView(given, at, at) for at in range(len(given))]
    return [PromptView(holder, "prompt", 0)] if isinstance(given, str | list) else []


def _spell_as_messages(job_input: dict[str, Any]) -> None:
    """Rewrite each text as a conversation of one turn, if the job has `apply_chat_template`."""
    given = job_input.get("prompt")
    texts = given if isinstance(given, list) else [given]
    with suppress(ValueError):
        if not to_flag(job_input.get("apply_chat_template")):
            return
        if job_input.get("messages") is None and texts and all(type(t) is str for t in texts):
            if not all(texts):
                raise InvalidRequest("prompt is empty", "prompt")
            chats = [[user_turn(str(text))] for text in texts]
            job_input["messages"] = chats if isinstance(given, list) else chats[0]
            del job_input["prompt"]
