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
_ROLES = {"developer": "system", "function": "tool", "tool_result": "tool"}
_ROLES |= dict.fromkeys(("function_call_output", "custom_tool_call_output"), "tool")
_ROLES |= dict.fromkeys(_REASONING, "reasoning")
_DEEPEST = 8


class PromptView:
    """One conversation, plain text or list of token ids."""

    def __init__(self, holder: Any, key: str | int, index: int) -> None:
        self._holder, self._key, self._index = holder, key, index

    @property
    def kind(self) -> Literal["chat", "text", "tokens"]:
        """A `chat` goes through the chat template, and `tokens` have no text to read."""
        return "text" if isinstance(self._holder[self._key], str) else "tokens"

    @property
    def texts(self) -> list[TextView]:
        """In order, the system prompt and every part of every turn. A plain text is a `user`'s."""
        is_text = self.kind == "text"
        return [TextView(self._holder, self._key, "user", self._index)] if is_text else []

    @property
    def messages(self) -> list[Message] | None:
        """A chat's own list of turns, to which `{"role": ..., "content": TEXT}` can be added."""
        return None

    @property
    def has_system(self) -> bool:
        return False

    def add_system(self, text: str) -> None:
        """Put `text` before any system prompt that is there, or before a plain text."""
        if self.kind == "tokens":
            message = "prompt must be a text, since this worker adds to it, and not token ids."
            raise InvalidRequest(message, "prompt")
        if self._holder[self._key]:  # An empty prompt stays what it is, to be refused as such.
            self._holder[self._key] = f"{text}\n\n{self._holder[self._key]}"


class _Chat(PromptView):
    def __init__(self, holder: Any, key: str | int, index: int, system: str | None = None) -> None:
        super().__init__(holder, key, index)
        self._system_field = system

    @property
    def kind(self) -> Literal["chat"]:
        return "chat"

    @property
    def texts(self) -> list[TextView]:
        turns = _texts(self._holder, self._key, "user", self._index)
        return [*self._system_beside_turns(), *turns]

    @property
    def messages(self) -> list[Message]:
        if isinstance(turns := self._holder[self._key], str):
            turns = self._holder[self._key] = [user_turn(turns)]
        return turns  # type: ignore[no-any-return]

    @property
    def has_system(self) -> bool:
        in_turns = any(map(_is_system, objects(self._holder[self._key])))
        return in_turns or any(one.text for one in self._system_beside_turns())

    def add_system(self, text: str) -> None:
        turns = self._holder[self._key]
        if not turns:
            return
        # Many chat templates take only one system prompt, and only as the first turn.
        if self._system_field and self._holder.get(self._system_field):
            _put_first(self._holder, self._system_field, text, "text")
        elif isinstance(turns, list) and _is_system(turns[0]):
            part = "input_text" if self._key == "input" else "text"
            _put_first(turns[0], "content", text, part)
        elif self._system_field:
            self._holder[self._system_field] = text
        else:
            self.messages.insert(0, {"role": "system", "content": text})

    def _system_beside_turns(self) -> Iterator[TextView]:
        if self._system_field and self._system_field in self._holder:
            yield from _texts(self._holder, self._system_field, "system", self._index)


def with_system(prompt: Any, text: str, *, default: bool) -> list[Message]:
    """Return a text or a conversation as a new conversation with `text` as its system prompt.

    A `default` yields to the conversation's own. Any other goes before that, in the same turn.
    """
    if not isinstance(prompt, str) and not (isinstance(prompt, list) and objects(prompt[:1])):
        message = "A system prompt needs a text or a conversation to go with, not token ids."
        raise InvalidRequest(message, "system")
    turns = [user_turn(prompt)] if isinstance(prompt, str) else [dict(prompt[0]), *prompt[1:]]
    chat = _Chat([turns], 0, 0)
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
        for name in _TEXT_KEYS:
            if name in value:
                yield from _texts(value, name, _ROLES.get(name, role), index, depth + 1)


def route_prompts(route: object, body: dict[str, Any]) -> list[PromptView]:
    if route == routes.COMPLETIONS:
        embedded = [PromptView({"embeds": None}, "embeds", 0)] if body.get("prompt_embeds") else []
        return [*_plain_prompts(body), *embedded]
    field, system = _CONVERSATION_FIELDS.get(str(route), ("", None))
    is_chat = isinstance(body.get(field), list | str if route == routes.RESPONSES else list)
    return [_Chat(body, field, 0, system)] if field and is_chat else []


def native_prompts(job_input: dict[str, Any]) -> list[PromptView]:
    _spell_as_messages(job_input)
    chats = job_input.get("messages")
    if not isinstance(chats, list) or not chats:
        return _plain_prompts(job_input)
    if not isinstance(chats[0], list):
        return [_Chat(job_input, "messages", 0)]
    return [_Chat(chats, at, at) for at, turns in enumerate(chats) if isinstance(turns, list)]


def _plain_prompts(holder: dict[str, Any]) -> list[PromptView]:
    given = holder.get("prompt")
    if isinstance(given, list) and given and isinstance(given[0], str | list):
        return [PromptView(given, at, at) for at in range(len(given))]
    return [PromptView(holder, "prompt", 0)] if isinstance(given, str | list) else []


def _spell_as_messages(job_input: dict[str, Any]) -> None:
    """With `apply_chat_template`, each text is a conversation of one turn."""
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
