"""Seeded jobs that are valid and costly, each sent beside a stream whose pauses are measured."""

import json
import math
import random
import string
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from tests.support.queue import Queue

Body = dict[str, Any]
Maker = Callable[[random.Random, int], Body]

_SECONDS_PER_JOB = 30
_WATCHER = {"prompt": "Hi", "max_tokens": 3000, "ignore_eos": True, "stream": True}


def words(chance: random.Random, size: int) -> str:
    """Mostly new words, which no tokenizer has cached."""
    return "".join(chance.choices(string.ascii_lowercase + " " * 6, k=size))


def ids(chance: random.Random, count: int) -> list[int]:
    return chance.choices(range(100, 1000), k=count)


def turns(count: int) -> list[Body]:
    return [{"role": ("user", "assistant")[n % 2], "content": "a"} for n in range(count | 1)]


def parts(count: int) -> list[Body]:
    return [{"role": "user", "content": [{"type": "text", "text": "a"}] * count}]


def route(path: str, **body: Any) -> Body:
    return {"openai_route": path, "openai_input": body}


def schema(chance: random.Random, keys: int) -> Body:
    names = ("".join(chance.choices(string.ascii_lowercase, k=8)) for _ in range(keys))
    return {"type": "object", "properties": {name: {"type": "string"} for name in names}}


_HI = {"prompt": "Hi", "max_tokens": 2}
_CUT = {"truncate_prompt_tokens": 100, "max_tokens": 1}
_CHAT, _TEXT = "/v1/chat/completions", "/v1/completions"

KINDS: dict[str, tuple[int, int, Maker]] = {
    # Each has the size near podllm's limit, and the one near MAX_INPUT_BYTES.
    "metadata lists": (490_000, 4_900_000, lambda _, n: _HI | {"metadata": [[]] * n}),
    "metadata keys": (
        195_000,
        1_200_000,
        lambda _, n: _HI | {"metadata": dict.fromkeys(range(n), 0)},
    ),
    "long text, cut": (
        19_000_000,
        19_000_000,
        lambda c, n: _CUT | {"prompt": words(c, 1000) * (n // 1000)},
    ),
    "many ids, cut": (990_000, 3_900_000, lambda c, n: _CUT | {"prompt": ids(c, n)}),
    "route ids, cut": (990_000, 3_900_000, lambda c, n: route(_TEXT, prompt=ids(c, n), **_CUT)),
    "many prompts": (
        4096,
        4096,
        lambda c, n: {"prompt": [words(c, 20) for _ in range(n)], "max_tokens": 1},
    ),
    "route prompts": (
        4096,
        4096,
        lambda c, n: route(_TEXT, prompt=[words(c, 20) for _ in range(n)], max_tokens=1),
    ),
    "native turns": (9990, 500_000, lambda _, n: _CUT | {"messages": turns(n)}),
    "chat turns": (9990, 500_000, lambda _, n: route(_CHAT, messages=turns(n), **_CUT)),
    "chat parts": (9990, 500_000, lambda _, n: route(_CHAT, messages=parts(n), **_CUT)),
    "responses turns": (
        2990,
        500_000,
        lambda _, n: route("/v1/responses", input=turns(n), truncation="auto", max_output_tokens=1),
    ),
    "messages parts": (
        4000,
        500_000,
        lambda _, n: route("/v1/messages", messages=parts(n), max_tokens=1),
    ),
    "tokenize": (
        500_000,
        19_000_000,
        lambda c, n: route("/tokenize", prompt=words(c, n // 10) * 10, return_token_strs=True),
    ),
    "tokenize turns": (9990, 500_000, lambda _, n: route("/tokenize", messages=turns(n))),
    "detokenize": (200_000, 3_900_000, lambda c, n: route("/detokenize", tokens=ids(c, n))),
    "stop strings": (
        990,
        300_000,
        lambda c, n: (
            _HI | {"n": 200, "stream": True, "stop": [words(c, 10) * (n // 10) for _ in range(64)]}
        ),
    ),
    "stop ids": (15_000, 900_000, lambda c, n: _HI | {"n": 200, "stop_token_ids": ids(c, n)}),
    "extra_args": (60_000, 19_000_000, lambda _, n: _HI | {"n": 200, "extra_args": {"a": "a" * n}}),
    "prompt logprobs": (
        4000,
        4000,
        lambda c, n: {"prompt": ids(c, n), "prompt_logprobs": 20, "max_tokens": 1},
    ),
    "chat logprobs": (
        4000,
        4000,
        lambda c, n: route(
            _CHAT,
            messages=[{"role": "user", "content": " a" * n}],
            prompt_logprobs=20,
            max_tokens=1,
        ),
    ),
    "echo": (
        3300,
        4000,
        lambda c, n: route(_TEXT, prompt=ids(c, n), echo=True, logprobs=5, n=10, max_tokens=1),
    ),
    "logprobs": (200, 4096, lambda _, n: _HI | {"n": n, "logprobs": 20, "max_tokens": 30}),
    "route logprobs": (
        200,
        4096,
        lambda _, n: route(
            _CHAT, messages=turns(1), n=n, logprobs=True, top_logprobs=20, max_tokens=30
        ),
    ),
    "text logprobs": (
        200,
        4096,
        lambda _, n: route(_TEXT, prompt="Hi", n=n, logprobs=20, max_tokens=70),
    ),
    "responses logprobs": (
        3900,
        3900,
        lambda _, n: route(
            "/v1/responses",
            input="Hi",
            include=["message.output_text.logprobs"],
            top_logprobs=20,
            max_output_tokens=n,
        ),
    ),
    "regex": (
        50,
        1000,
        lambda _, n: _HI | {"max_tokens": 30, "guided_regex": f"(.{{0,{n}}}){{0,{n}}}x"},
    ),
    "word regex": (
        50,
        1000,
        lambda _, n: _HI | {"max_tokens": 100, "guided_regex": f"(\\w+ ?){{1,{n}}}"},
    ),
    "optional keys": (2000, 7000, lambda c, n: _HI | {"guided_json": schema(c, n)}),
    "ambiguous grammar": (
        30,
        300,
        lambda _, n: _HI | {"max_tokens": n, "guided_grammar": "root ::= root root | [a-z]"},
    ),
    "choices": (
        5000,
        20_000,
        lambda c, n: _HI | {"guided_choice": [words(c, 8) + "." for _ in range(n)]},
    ),
}


def make_jobs(seed: int, rounds: int) -> Iterator[tuple[str, bytes]]:
    """Each kind at the limit and far past it, and in later rounds at a random size."""
    chance = random.Random(seed)
    for number in range(rounds):
        for kind, (limit, largest, make) in KINDS.items():
            drawn = round(math.exp(chance.uniform(math.log(limit / 10), math.log(largest))))
            size = (limit, largest, drawn)[min(number, 2)]
            if number != 1 or largest != limit:
                yield (
                    f"{kind}, {size:,}",
                    json.dumps(make(chance, size), separators=(",", ":")).encode(),
                )


@dataclass(frozen=True)
class Trial:
    outcome: str
    longest_pause: float


def try_beside_a_stream(queue: Queue, job_input: bytes) -> Trial:
    """A job that is only slow is cancelled. Its outcome is then CANCELLED."""
    stream = queue.submit(_WATCHER)
    queue.wait_until(lambda: stream.chunk_uploads)
    job, arrivals = queue.submit(job_input), list[float]()
    queue.wait_until(lambda: job.taken_at)
    began = time.monotonic()
    while not job.ended.wait(0.05):
        if time.monotonic() - began > _SECONDS_PER_JOB:
            queue.cancel(job)
        if stream.ended.is_set():
            arrivals += (upload.at for upload in stream.chunk_uploads)
            stream = queue.submit(_WATCHER)
    seen = len(stream.chunk_uploads)
    queue.wait_until(lambda: len(stream.chunk_uploads) > seen + 2 or stream.ended.is_set())
    queue.cancel(stream)
    arrivals += (upload.at for upload in stream.chunk_uploads)
    pause = max(later - earlier for earlier, later in pairwise(arrivals) if later > began)
    return Trial(job.error["type"] if job.status == "FAILED" else job.status, pause)
