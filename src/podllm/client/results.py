"""What comes back: a job's chunk, read into an answer per row and a sample per choice."""

import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from typing import Any

from podllm.errors import PodllmError, ServerError, read_error

Usage = dict[str, int]
"""Tokens, as `input` and `output`."""


def no_usage() -> Usage:
    return {"input": 0, "output": 0}


@dataclass
class Answer:
    """One row's choices, in the job's own form, or its error."""

    choices: list[Any] = field(default_factory=list)
    usage: Usage = field(default_factory=no_usage)
    error: PodllmError | None = None


@dataclass(frozen=True, slots=True)
class Sample:
    """One answer to one prompt."""

    index: int
    """Its position among all the call's samples."""
    prompt_index: int
    text: str
    token_ids: list[int]
    finish_reason: str
    """`stop`, `length`, `tool_calls` or `error`."""
    logprobs: list[float] | None = None
    """Of each token, with `logprobs=k`."""
    top_logprobs: list[list[dict[str, Any]]] | None = None
    """For each token the k likeliest, as `token`, `token_id` and `logprob`."""
    prompt_token_ids: list[int] | None = None
    """With `prompt_logprobs`, on a prompt's first sample."""
    prompt_logprobs: list[float | None] | None = None
    prompt_top_logprobs: list[list[dict[str, Any]] | None] | None = None
    error: PodllmError | None = None
    """With `on_error="return"`, why the prompt has no answer."""
    parsed: Any = None
    """With `schema`, the model's instance or the JSON value."""
    tool_calls: list[dict[str, Any]] | None = None
    """With `tools`, in OpenAI's form."""
    reasoning: str | None = None
    """What the engine's reasoning parser set apart."""
    content: str = ""
    """The text without its reasoning."""

    @property
    def tokens(self) -> list[str]:
        """The text in the form that RunPod's other clients read."""
        return [self.text]


_CHOICE_FIELDS = {one.name for one in fields(Sample)} - {"index", "prompt_index", "error"}


def to_samples(answer: Answer, prompt_index: int, n: int, first_index: int) -> list[Sample]:
    """Make a sample of each choice, or `n` samples that carry the answer's error."""
    samples: list[Sample] = []
    for choice in answer.choices or [{"text": "", "finish_reason": "error"}] * n:
        given = {"token_ids": [], "content": choice["text"]}
        given |= {name: choice[name] for name in _CHOICE_FIELDS & choice.keys()}
        samples.append(
            Sample(first_index + len(samples), prompt_index, error=answer.error, **given)
        )
    return samples


@dataclass(frozen=True)
class Stats:
    """Totals over a Generator's calls, failed and dropped ones included."""

    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    seconds: float = 0.0
    """Summed, so calls that overlap count twice."""


def native_chunk(chunk: Any) -> dict[str, Any]:
    if not (isinstance(chunk, dict) and {"seq", "choices", "usage"} <= chunk.keys()):
        raise _not_podllm(chunk)
    return chunk


def read_answers(output: list[Any], rows: int) -> list[Answer]:
    """Share an unstreamed job's one chunk out among its rows."""
    if len(output) != 1:
        raise _not_podllm(output)
    chunk = native_chunk(output[0])
    by_row: dict[int, list[dict[str, Any]]] = {}
    for choice in chunk["choices"]:
        by_row.setdefault(choice["prompt_index"], []).append(choice)
    if by_row.keys() != set(range(rows)):
        raise _not_podllm(output)
    return [_answer(by_row[row], chunk["usage"] if rows == 1 else None) for row in range(rows)]


def _answer(choices: list[dict[str, Any]], usage: Usage | None) -> Answer:
    usage = usage or choices[0].get("usage") or no_usage()
    for choice in choices:
        if choice["finish_reason"] == "error":
            return Answer(usage=usage, error=read_error(choice.get("error")))
    return Answer(choices, usage)


@contextmanager
def reading_body(output: list[Any]) -> Iterator[Any]:
    """Yield an OpenAI job's response. A body of another form is the endpoint's fault."""
    try:
        yield output[0]
    except (LookupError, TypeError, ValueError, struct.error):
        raise _not_podllm(output) from None


def read_chat_answer(output: list[Any], _rows: int) -> list[Answer]:
    """Read the chat route's response to one row into native choices."""
    with reading_body(output) as body:
        counts = body["usage"]
        usage = {"input": counts["prompt_tokens"], "output": counts["completion_tokens"]}
        return [Answer([_native_choice(choice) for choice in body["choices"]], usage)]


def _native_choice(choice: Mapping[str, Any]) -> dict[str, Any]:
    message = choice["message"]
    native = {
        "text": message.get("content") or "",
        "token_ids": choice.get("token_ids") or [],
        "finish_reason": choice["finish_reason"],
        "tool_calls": message.get("tool_calls") or [],
    }
    if message.get("reasoning") is not None:
        native["reasoning"] = message["reasoning"]
    if steps := (choice.get("logprobs") or {}).get("content"):
        native["logprobs"] = [step["logprob"] for step in steps]
        if steps[0]["top_logprobs"]:
            native["top_logprobs"] = [step["top_logprobs"] for step in steps]
    return native


def _not_podllm(output: Any) -> ServerError:
    return ServerError(f"The endpoint does not answer as a podllm worker does: {output!r:.300}")
