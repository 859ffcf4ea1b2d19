"""Picks the parsers that fit a model."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from vllm.parser import ParserManager
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager

from podllm.engine.options import AUTO, Choice, Parsers
from podllm.engine.start.parsers.read_back import Reader
from podllm.engine.start.parsers.samples import Template

HARMONY = "harmony"
BUILT_IN = {
    HARMONY: ("openai", "openai_gptoss"),
    "mistral": ("mistral", "mistral"),
    "deepseek_v32": ("deepseek_v32", "deepseek_v3"),
    "cohere cmd3": ("cohere_command3", "cohere_command3"),
    "cohere cmd4": ("cohere_command4", "cohere_command4"),
    **{name: (name, name) for name in ("deepseek_v4", "deepseek_v41", "kimi_k3", "inkling")},
}
"""The tool and reasoning parsers of the chat formats that vLLM writes in code, not by template."""

_BY_MARKER = {"<|tool_call|>": "granite", "<|tool_call_start|>": "lfm2"}
"""Tool parsers by the token that begins a call, for families whose templates write no calls."""

_DECLARED = "hf"
_READS_CALL = "it reads back a call in the chat template's format"
# Where several parsers read one format, the one made for it, or the most used, goes first.
_USUAL_TOOL = (
    "hermes",
    "qwen3_coder",
    "llama3_json",
    "lfm2",
    "pythonic",
    "mistral",
    "glm45",
    "jamba",
)
_USUAL_REASONING = ("qwen3", "deepseek_r1", "deepseek_v3")


@dataclass(frozen=True)
class ChatFormat:
    """All that decides a model's parsers, beside its tokenizer."""

    model_type: str
    built_in: str | None = None
    """A key of `BUILT_IN`."""
    template: str | None = None
    template_values: dict[str, Any] = field(default_factory=dict)
    declared: dict[str, Any] | None = None
    """The tokenizer's `response_template`."""
    end_tokens: list[int] = field(default_factory=list)


def detect(wanted: Parsers, chat: ChatFormat, tokenizer: Any) -> Parsers:
    """Find the parsers that are `AUTO`. It imports many, so call it in a child."""
    search = _Search(chat, tokenizer)
    tool, reasoning, shows_tools = wanted.tool, wanted.reasoning, search.shows_tools()
    if tool.name == AUTO:
        beside = None if reasoning.name == AUTO else reasoning.name
        choices = search.tool_parsers(shows_tools)
        tool = next(one for one in choices if not one.name or search.can_pair(one.name, beside))
    elif tool.name and not search.can_pair(tool.name, None):
        tool = Choice(None, f"{tool.name} does not fit the model's tokenizer")
    if reasoning.name == AUTO:
        choices = search.reasoning_parsers()
        reasoning = next(
            one for one in choices if not one.name or search.can_pair(tool.name, one.name)
        )
    return Parsers(tool, reasoning, shows_tools, search.shows_calls())


class _Search:
    """Lists the choices that fit, best first. The last has no parser, and says why."""

    def __init__(self, chat: ChatFormat, tokenizer: Any) -> None:
        self._chat, self._tokenizer = chat, tokenizer
        self._reader = Reader(tokenizer, chat.end_tokens)
        self._template = Template(tokenizer, chat.template or "", chat.template_values)

    def shows_tools(self) -> bool:
        chat = self._chat
        return bool(chat.built_in or (chat.template and self._template.shows_tools()))

    def shows_calls(self) -> bool:
        return not self._chat.template or self._template.shows_calls()

    def can_pair(self, tool: str | None, reasoning: str | None) -> bool:
        """Whether vLLM accepts the pair. `hf` also needs its field in the `response_template`."""
        harmony = self._chat.built_in == HARMONY
        try:
            ParserManager.get_parser(
                tool, reasoning, True, is_harmony=harmony, tokenizer=self._tokenizer
            )
        except TypeError:
            return False
        return True

    def tool_parsers(self, shows_tools: bool) -> Iterator[Choice]:
        if not shows_tools:
            lacks = "the chat template has no place for tools"
            yield Choice(None, lacks if self._chat.template else "the model has no chat template")
        yield from self._named_by_the_model(0)
        calls, untidy = self._template.calls(), []
        for name in self._in_order(ToolParserManager.list_registered(), _USUAL_TOOL):
            left = {self._reader.left_of_call(name, call) for call in calls} - {None}
            if "" in left:
                yield Choice(name, _READS_CALL)
            elif left:
                untidy.append(Choice(name, f"{_READS_CALL}, though it leaves some markup"))
        yield from untidy
        for marker, name in _BY_MARKER.items():
            if not calls and marker in self._tokenizer.get_vocab():
                yield Choice(name, f"the chat template shows tools, and the tokenizer has {marker}")
        unread = "no parser reads back the chat template's calls"
        yield Choice(None, unread if calls else "the chat template does not write tool calls")

    def reasoning_parsers(self) -> Iterator[Choice]:
        yield from self._named_by_the_model(1)
        thoughts, answers = self._template.thoughts_and_answers()
        if not thoughts:
            yield Choice(None, "the chat template shows no reasoning")
        for name in self._in_order(ReasoningParserManager.list_registered(), _USUAL_REASONING):
            if all(self._reader.reads_answer(name, turn) for turn in thoughts + answers):
                yield Choice(name, "it tells the chat template's reasoning from its answers")
        yield Choice(None, "no parser tells the chat template's reasoning from its answers")

    def _named_by_the_model(self, kind: int) -> Iterator[Choice]:
        if built_in := self._chat.built_in:
            yield Choice(BUILT_IN[built_in][kind], f"the model's chat format is {built_in}")
            yield Choice(None, f"the parser for {built_in} does not fit this tokenizer")
        if self._chat.declared:
            yield Choice(_DECLARED, "the tokenizer declares a response_template")

    def _in_order(self, names: Iterable[str], usual: Sequence[str]) -> list[str]:
        """Rank the parsers: first one named after the model's type, then the usual ones."""
        family = _letters(self._chat.model_type)

        def rank(name: str) -> tuple[bool, int, str]:
            place = usual.index(name) if name in usual else len(usual)
            return not family.startswith(_letters(name)), place, name

        return sorted(set(names) - {_DECLARED}, key=rank)


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name)
