"""Packs rows, each one prompt with its options, into jobs that an endpoint can answer whole."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from podllm.client.media import inline_media, inlined_size
from podllm.client.results import Answer, read_answers, read_chat_answer
from podllm.client.schema import Schema
from podllm.errors import InvalidRequest
from podllm.jobs.formats.native.input import sort_input
from podllm.jobs.sampling import Sampling, read_sampling
from podllm.system import strict_json

TOOL_OPTIONS = ("tools", "tool_choice", "parallel_tool_calls")
ROWS_PER_JOB = 64
# Under half of RunPod's limits, which are 10 MB each way.
_BYTES_PER_JOB = 4_000_000
# As many such jobs as one GPU takes end within RunPod's default timeout of ten minutes.
_TOKENS_PER_JOB = 32_768
_USUAL_MAX_TOKENS = 1024
# Of JSON, per token: its text twice and its id; its logprob; one of its alternatives.
_TOKEN_BYTES, _LOGPROB_BYTES, _ALTERNATIVE_BYTES = 40, 24, 80

_UNSTREAMED = {"stream": False, "return_token_ids": True}


@dataclass(frozen=True)
class Pack:
    """Rows that share one job. Any part of them can be sent as a job of its own."""

    write: Callable[[list[Any]], Mapping[str, Any]]
    """Makes a job's input of some rows' items."""
    read: Callable[[list[Any], int], list[Answer]]
    """Shares a job's output out among that many rows."""
    rows: list[tuple[int, Any]]
    """Each row's position among all rows, and its item, such as a prompt."""
    failures: int = 0
    """Server errors that these rows have been retried for."""

    def job_input(self) -> Mapping[str, Any]:
        return self.write([item for _, item in self.rows])


class _Packer:
    """Fills packs with rows that differ only in their prompts, by their worst-case results."""

    def __init__(self, options: dict[str, Any], prompt_field: str, most_rows: int) -> None:
        def write(prompts: list[Any]) -> dict[str, Any]:
            return {**options, prompt_field: prompts if len(prompts) > 1 else prompts[0]}

        self.packs = [Pack(write, read_answers, [])]
        self._bytes = 0
        sampling = sampling_of(options)
        length = _USUAL_MAX_TOKENS if sampling.max_tokens is None else sampling.max_tokens
        tokens = max(1, length) * sampling.width
        self._most_rows = max(1, min(most_rows, _TOKENS_PER_JOB // tokens))
        self._output_bytes = tokens * _TOKEN_BYTES
        if sampling.logprobs is not None:
            alternatives = sampling.logprobs + len(sampling.logprob_token_ids)
            self._output_bytes += tokens * (_LOGPROB_BYTES + _ALTERNATIVE_BYTES * alternatives)
        # A prompt is sent once. Scored, it comes back as an id and logprobs per few bytes.
        listed = sampling.prompt_logprobs
        self._prompt_weight = 1 if listed is None else 10 + listed * _ALTERNATIVE_BYTES // 3

    def add(self, position: int, prompt: Any) -> None:
        size = self._output_bytes + self._prompt_weight * _size(prompt)
        last = self.packs[-1]
        if last.rows and (len(last.rows) == self._most_rows or self._bytes + size > _BYTES_PER_JOB):
            self.packs.append(replace(last, rows=[]))
            self._bytes = 0
        self.packs[-1].rows.append((position, prompt))
        self._bytes += size


def pack_rows(
    rows: Sequence[Mapping[str, Any]], most_rows: int, schema: Schema | None = None
) -> tuple[list[Pack], dict[int, InvalidRequest]]:
    """Return the packs, earliest row first, and by position the rows that cannot be sent."""
    packers: dict[object, _Packer] = {}
    packs, refused = [], {}
    for position, row in enumerate(rows):
        try:
            options = {**(schema.constrain(row) if schema else row), **_UNSTREAMED}
            # Only the chat route parses tool calls and continues a turn, a row at a time.
            options["use_openai_format"] = bool(
                row.get("tools") or row.get("continue_final_message")
            )
            if options["use_openai_format"]:
                packs.append(Pack(lambda jobs: jobs[0], read_chat_answer, [(position, options)]))
                continue
            options.pop("metadata", None)
            prompt_field = "prompt" if options.get("messages") is None else "messages"
            prompt = _only_prompt(prompt_field, options.pop(prompt_field, None))
            # Side by side, two bare numbers or messages would read as one prompt.
            form = type(prompt) if isinstance(prompt, str | list) else position
            kind = (prompt_field, form, repr(options))
            if kind not in packers:
                packers[kind] = _Packer(options, prompt_field, most_rows)
            packers[kind].add(position, prompt)
        except InvalidRequest as error:
            refused[position] = error
    packs += [pack for packer in packers.values() for pack in packer.packs if pack.rows]
    return sorted(packs, key=lambda pack: pack.rows[0][0]), refused


def encode(value: Any) -> bytes:
    with _as_json():
        try:
            return strict_json.dumps(value)
        except TypeError:
            return strict_json.dumps(inline_media(value))


def _size(prompt: Any) -> int:
    with _as_json():
        try:
            return len(strict_json.dumps(prompt))
        except TypeError:
            if not isinstance(prompt, list):
                raise
            return inlined_size(prompt)


@contextmanager
def _as_json() -> Iterator[None]:
    try:
        yield
    except (TypeError, RecursionError) as error:
        raise InvalidRequest(f"The request cannot be sent as JSON: {error}.") from None


def _only_prompt(prompt_field: str, value: Any) -> Any:
    """Refuse a row that an endpoint would take for several. All else is the endpoint's to judge."""
    if not (isinstance(value, list) and value and isinstance(value[0], str | list)):
        return value
    if len(value) > 1:
        wanted = "one prompt" if prompt_field == "prompt" else "one conversation"
        raise InvalidRequest(f"Expected {wanted}, got a list of {len(value)}.", prompt_field)
    return _only_prompt(prompt_field, value[0])


def sampling_of(options: Mapping[str, Any]) -> Sampling:
    """Check a job's input, but for its prompt, as an endpoint would."""
    fields = sort_input({**options, "prompt": "any", "messages": None})
    return read_sampling(fields.own.sampling_params, fields.parameters)
