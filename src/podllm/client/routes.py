"""The work that native jobs cannot do, as packs for an endpoint's OpenAI routes."""

import base64
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from podllm.client.packing import ROWS_PER_JOB, Pack
from podllm.client.results import Answer, reading_body

_BODY_NAMES = {"max_tokens": "max_completion_tokens"}


@dataclass(frozen=True)
class Route:
    """A route that gives a value for each item. That value is its answer's only choice."""

    path: str
    options: tuple[str, ...]
    write: Callable[[list[Any]], dict[str, Any]]
    """Puts some items into the fields of a request's body."""
    read: Callable[[Any], dict[int, Any]]
    """Finds the values in a response's body, by their items' indexes."""
    items_per_job: int = ROWS_PER_JOB

    def packs(self, items: Sequence[Any], options: Mapping[str, Any]) -> Iterator[Pack]:
        def write(some: list[Any]) -> dict[str, Any]:
            return {"route": self.path, "body": {**fields, **self.write(some)}}

        fields = {_BODY_NAMES.get(name, name): value for name, value in options.items()}
        for start in range(0, len(items), self.items_per_job):
            rows = list(enumerate(items[start : start + self.items_per_job], start))
            yield Pack(write, self._answers, rows)

    def _answers(self, output: list[Any], count: int) -> list[Answer]:
        with reading_body(output) as body:
            values = self.read(body)
            answers = [Answer([values[index]]) for index in range(count)]
            # A route counts only a pack's tokens, so they stand on its first item.
            answers[0].usage["input"] = (body.get("usage") or {}).get("total_tokens", 0)
        return answers


def _floats(encoded: str) -> list[float]:
    data = base64.b64decode(encoded)
    return list(struct.unpack(f"<{len(data) // 4}f", data))


EMBED = Route(
    "/v1/embeddings",
    ("dimensions", "truncate_prompt_tokens", "cache_salt"),
    lambda texts: {"input": texts, "encoding_format": "base64"},  # A quarter of decimals' size.
    lambda body: {one["index"]: _floats(one["embedding"]) for one in body["data"]},
)
RERANK = Route(
    "/v1/rerank",
    ("truncate_prompt_tokens", "cache_salt"),
    lambda documents: {"documents": documents},
    lambda body: {one["index"]: one["relevance_score"] for one in body["results"]},
)
TRANSCRIBE = Route(
    "/v1/audio/transcriptions",
    (
        *("language", "prompt", "hotwords", "max_tokens", "temperature", "top_p", "top_k", "min_p"),
        *("seed", "frequency_penalty", "presence_penalty", "repetition_penalty", "cache_salt"),
    ),
    lambda recordings: {"file": recordings[0]},
    lambda body: {0: body["text"]},
    items_per_job=1,
)
TOKENIZE = Route(
    "/tokenize",
    ("add_special_tokens", "chat_template_kwargs", "tools"),
    lambda prompts: {"prompt" if isinstance(prompts[0], str) else "messages": prompts[0]},
    lambda body: {0: body["tokens"]},
    items_per_job=1,
)
DETOKENIZE = Route(
    "/detokenize",
    (),
    lambda token_ids: {"tokens": token_ids[0]},
    lambda body: {0: body["prompt"]},
    items_per_job=1,
)
