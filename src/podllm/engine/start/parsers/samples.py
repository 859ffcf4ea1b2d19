"""What a model would write for a tool call or a thought, going by its chat template."""

import itertools
import json
import os
import re
from dataclasses import dataclass, field, replace
from typing import Any

FUNCTION, ARGUMENTS = "tide_times", {"harbour": "Port Ellen", "days": 3}
THOUGHT, ANSWER = "Spring tides follow the moon.", "High water is at noon."
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": FUNCTION,
            "description": "Look up the tides.",
            "parameters": {
                "type": "object",
                "properties": {
                    "harbour": {"type": "string", "description": "Its name."},
                    "days": {"type": "integer", "description": "How many."},
                },
                "required": ["harbour", "days"],
            },
        },
    }
]
QUESTION = "When is high water?"

# Mistral's templates demand nine letters or digits. Kimi's write the id in place of the name.
_CALL_IDS = ("a1b2c3d4e", f"functions.{FUNCTION}:0")
_THOUGHT_FIELDS = ("reasoning", "reasoning_content", "thinking")
_THINKING_SWITCHES = ("enable_thinking", "thinking")
# Some templates write no calls, but show the model this form of one.
_TOLD_FORMAT = re.compile(r'<tool_call>\s*\{"name":[^\n]*"arguments":')
_THINKING_TAG = re.compile(r"</?((?:\w+:)?think(?:ing)?)>")


@dataclass(frozen=True)
class SampleTurn:
    """One turn: the prompt, and the text that the model writes after it."""

    prompt: str
    output: str
    values: dict[str, Any] = field(default_factory=dict)
    """The request's `chat_template_kwargs`."""


@dataclass(frozen=True)
class Template:
    """A chat template, with the operator's default values for it."""

    tokenizer: Any
    source: str
    values: dict[str, Any]

    def shows_tools(self) -> bool:
        """Whether it renders tools. True if it fails here, since it may not on a caller's chat."""
        system = {"role": "system", "content": "Be brief."}
        prompts = self._render(TOOLS, {}), self._render(TOOLS, {}, before=system)
        return not any(prompts) or any(FUNCTION in prompt for prompt in prompts)

    def shows_calls(self) -> bool:
        """Whether it renders the calls of an earlier turn. True if it fails here, as above."""
        texts = [self._render(TOOLS, {}, reply={"role": "assistant", **one}) for one in _calling()]
        return not any(texts) or any(str(ARGUMENTS["harbour"]) in text for text in texts)

    def calls(self) -> list[SampleTurn]:
        """Render a tool call in each form that the template accepts."""
        samples: list[SampleTurn] = []
        for reply in _calling():
            sample = self._sample(TOOLS, {}, reply)
            if FUNCTION in sample.output and sample not in samples:
                samples.append(sample)
        prompt = self._render(TOOLS, {})
        if not samples and _TOLD_FORMAT.search(prompt):
            said = json.dumps({"name": FUNCTION, "arguments": ARGUMENTS})
            return [SampleTurn(prompt, f"<tool_call>\n{said}\n</tool_call>", self.values)]
        return samples

    def thoughts_and_answers(self) -> tuple[list[SampleTurn], list[SampleTurn]]:
        """Turns that think and then answer, and turns that only answer, in each mode it has."""
        default = self._render(None, {})
        for switch in _THINKING_SWITCHES:
            on, off = {switch: True}, {switch: False}
            if self._render(None, on) != self._render(None, off):
                thinks = default == self._render(None, on)
                thoughts = [self._thought(values) for values in [on, {}][: 1 + thinks]]
                answers = [self._answer(values) for values in [off, {}][: 2 - thinks]]
                return [thought for thought in thoughts if thought], answers
        if not (thought := self._thought({})):
            return [], []
        if not thought.output.lstrip().startswith(THOUGHT):
            return [thought], [self._answer({})]  # The model may be one that never thinks.
        # The prompt begins a thought, whatever switch a caller sends.
        off = thought.values | dict.fromkeys(_THINKING_SWITCHES, False)
        return [thought, replace(thought, values=off)], []

    def _thought(self, values: dict[str, Any]) -> SampleTurn | None:
        reply: dict[str, Any] = {"content": ANSWER} | dict.fromkeys(_THOUGHT_FIELDS, THOUGHT)
        sample = self._sample(None, values, reply)
        if THOUGHT in sample.output and ANSWER in sample.output:
            return sample
        # Some keep a thought only before a call, so the answer takes the call's place.
        reply |= {"content": "", "tool_calls": [_call(_CALL_IDS[0], ARGUMENTS)]}
        whole = self._sample(None, values, reply).output
        call = self._sample(None, values, reply | dict.fromkeys(_THOUGHT_FIELDS)).output
        if THOUGHT in whole and call and whole.endswith(call):
            return replace(sample, output=whole.removesuffix(call) + ANSWER)
        # Many leave past thoughts out, but name the tag that they cut at or end the prompt with.
        if not (sample.prompt and (tag := _THINKING_TAG.search(self.source))):
            return None
        start, end = f"<{tag[1]}>", f"</{tag[1]}>"
        start = "" if sample.prompt.rstrip().endswith(start) else start
        return SampleTurn(sample.prompt, start + THOUGHT + end + ANSWER, sample.values)

    def _answer(self, values: dict[str, Any]) -> SampleTurn:
        return SampleTurn(self._render(None, values), ANSWER, self.values | values)

    def _sample(self, tools: Any, values: dict[str, Any], reply: dict[str, Any]) -> SampleTurn:
        prompt = self._render(tools, values)
        whole = self._render(tools, values, reply={"role": "assistant", **reply})
        shared = [prompt, whole]
        if not whole.startswith(prompt):  # Its `<think>` must not match the `<` of a `<tool_call>`.
            plain = {"role": "assistant", "content": ANSWER}
            shared.append(self._render(tools, values, reply=plain))
        start = len(os.path.commonprefix(shared))  # noqa: RUF071
        return SampleTurn(prompt, whole[start:], self.values | values)

    def _render(
        self, tools: Any, values: dict[str, Any], *, before: Any = None, reply: Any = None
    ) -> str:
        """The text, or none where the template fails. Some read only contents made of parts."""
        options = self.values | values | {"chat_template": self.source, "tools": tools}
        options |= {"tokenize": False, "add_generation_prompt": reply is None}
        turns = [turn for turn in (before, {"role": "user", "content": QUESTION}, reply) if turn]
        for messages in (turns, [_in_parts(turn) for turn in turns]):
            try:
                text: str = self.tokenizer.apply_chat_template(messages, **options)
            except Exception:  # A template is anybody's code.
                continue
            if QUESTION in text:
                return text
        return ""


def _calling() -> list[dict[str, Any]]:
    """A turn that calls the tool, in each form that some template wants."""
    forms = itertools.product(_CALL_IDS, (ARGUMENTS, json.dumps(ARGUMENTS)), ("", None))
    return [{"content": text, "tool_calls": [_call(id_, values)]} for id_, values, text in forms]


def _call(call_id: str, arguments: object) -> dict[str, Any]:
    function = {"name": FUNCTION, "arguments": arguments}
    return {"id": call_id, "type": "function", "function": function}


def _in_parts(turn: dict[str, Any]) -> dict[str, Any]:
    return turn | {"content": [{"type": "text", "text": turn["content"] or ""}]}
