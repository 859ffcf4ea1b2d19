"""Gives a sample to one of vLLM's parsers, whole and token by token, as the chat route would."""

import itertools
import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser import ParserManager

from podllm.engine.start.parsers.samples import (
    ANSWER,
    ARGUMENTS,
    FUNCTION,
    QUESTION,
    THOUGHT,
    TOOLS,
    SampleTurn,
)

_THOUGHT_TAGS = re.compile(r"</?[\w:]*think\w*>")


@dataclass(frozen=True)
class _Reading:
    reasoning: str
    content: str
    function: str
    arguments: str


@dataclass(frozen=True)
class Reader:
    """Tries parsers on samples. One that raises, as on another family's tokenizer, has failed."""

    tokenizer: Any
    end_tokens: Collection[int]

    def left_of_call(self, parser: str, sample: SampleTurn) -> str | None:
        """The markup that it leaves in the content, or `None` if it does not read the call."""
        left = ""
        try:
            for read in self._readings(parser, None, sample):
                if (read.function, json.loads(read.arguments)) != (FUNCTION, ARGUMENTS):
                    return None
                left += _THOUGHT_TAGS.sub("", read.content).strip()
        except Exception:
            return None
        return left

    def reads_answer(self, parser: str, sample: SampleTurn) -> bool:
        """Whether it sets the sample's thought apart, if it has one, and nothing else."""
        wanted = (THOUGHT if THOUGHT in sample.output else "", ANSWER)
        try:
            return all(
                (read.reasoning.strip(), read.content.strip()) == wanted
                for read in self._readings(None, parser, sample)
            )
        except Exception:
            return False

    def _readings(
        self, tool: str | None, reasoning: str | None, sample: SampleTurn
    ) -> Iterator[_Reading]:
        kind: Any = ParserManager.get_parser(tool, reasoning, enable_auto_tools=True)
        body: dict[str, Any] = {"messages": [{"role": "user", "content": QUESTION}]}
        body |= {"chat_template_kwargs": sample.values} | ({"tools": TOOLS} if tool else {})
        request = ChatCompletionRequest.model_validate(body)

        def new_parser() -> Any:
            return kind(self.tokenizer, request.tools, chat_template_kwargs=sample.values)

        parser = new_parser()
        request = parser.adjust_request(request)
        prompt, tokens = self._encode(sample.prompt), self._encode(sample.output)
        tokens = list(itertools.takewhile(lambda token: token not in self.end_tokens, tokens))

        def text_up_to(count: int) -> str:
            skip = request.skip_special_tokens
            text: str = self.tokenizer.decode(tokens[:count], skip_special_tokens=skip)
            return text.rstrip("\N{REPLACEMENT CHARACTER}")  # Half a character is held back.

        parser.set_prompt_token_ids(prompt)
        thought, content, calls = parser.parse(text_up_to(len(tokens)), request, True, tokens)
        yield _reading([thought], [content], calls or [])

        parser, deltas, sent = new_parser(), [], ""
        for count, token in enumerate([*tokens, self.tokenizer.eos_token_id], 1):
            text, last = text_up_to(count), count > len(tokens)
            if delta := parser.parse_delta(
                text[len(sent) :], [token], request, prompt, finished=last
            ):
                deltas.append(delta)
            sent = text
        calls = [call.function for delta in deltas for call in delta.tool_calls if call.function]
        yield _reading([d.reasoning for d in deltas], [d.content for d in deltas], calls)

    def _encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False))


def _reading(thoughts: list[Any], contents: list[Any], calls: list[Any]) -> _Reading:
    fields = thoughts, contents, [call.name for call in calls], [call.arguments for call in calls]
    return _Reading(*("".join(filter(None, pieces)) for pieces in fields))
