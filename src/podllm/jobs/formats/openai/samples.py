"""`best_of`, and greedy `n` above 1. vLLM's routes have neither, so they are asked for another
number of samples than the caller gets."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from podllm.errors import InvalidRequest
from podllm.jobs import routes, sse
from podllm.jobs.engine_protocol import ModelInfo
from podllm.jobs.sampling import CASTS, GREEDY_BELOW

Body = dict[str, Any]

_COPIES_PER_TURN = 32


@dataclass(frozen=True)
class Copies:
    """Greedy samples are all alike, so one is generated and repeated."""

    n: int

    def whole(self, body: Body) -> None:
        body["choices"] = self._copies(body)
        self._count(body)

    async def events(self, events: AsyncGenerator[str, None]) -> AsyncGenerator[str, None]:
        async with aclosing(events):
            async for event in events:
                if (data := sse.parse(event)) is None:
                    yield event
                elif not data["choices"]:
                    self._count(data)
                    yield sse.encode(data, named=False)
                else:
                    for number, copy in enumerate(self._copies(data), start=1):
                        yield sse.encode(data | {"choices": [copy]}, named=False)
                        if number % _COPIES_PER_TURN == 0:
                            await asyncio.sleep(0)

    def _copies(self, body: Body) -> list[Body]:
        n = self.n
        return [
            one | {"index": one["index"] * n + at} for one in body["choices"] for at in range(n)
        ]

    def _count(self, body: Body) -> None:
        if usage := body.get("usage"):
            usage["completion_tokens"] *= self.n
            usage["total_tokens"] = usage["prompt_tokens"] + usage["completion_tokens"]


@dataclass(frozen=True)
class BestOf:
    """Of each prompt's `width` samples, the `n` with the highest total logprob are kept."""

    n: int
    width: int
    ranked: bool
    """Beams come in order."""
    shows_logprobs: bool

    def whole(self, body: Body) -> None:
        choices, best = sorted(body["choices"], key=lambda choice: choice["index"]), []
        for first in range(0, len(choices), self.width):
            samples = choices[first : first + self.width]
            if not self.ranked:
                samples.sort(key=_total_logprob, reverse=True)
            best += samples[: self.n]
        hidden = {} if self.shows_logprobs else {"logprobs": None}
        body["choices"] = [choice | hidden | {"index": at} for at, choice in enumerate(best)]


def plan_samples(body: Body, route: str, model: ModelInfo) -> Copies | BestOf | None:
    """Set the body's `n` to what has to be generated, and return how its answer is put right."""
    if route not in (routes.CHAT, routes.COMPLETIONS):
        return None
    n = body.get("n", 1)
    width = CASTS["best_of"].read("best_of", body.pop("best_of", n))
    if width == 1:  # OpenAI's default, which some clients always send.
        width = n
    if width < n:
        raise InvalidRequest(f"best_of must be at least n ({n}), got {width}", "best_of")
    beams = bool(body.get("use_beam_search"))
    if (
        width > 1
        and not beams
        and body.get("temperature", model.default_temperature) < GREEDY_BELOW
    ):
        body["n"] = 1
        return Copies(n) if n > 1 else None
    if width == n:
        return None
    if body.get("stream"):
        raise InvalidRequest(
            "best_of above n cannot be streamed: the best is known only at the end.", "best_of"
        )
    shows_logprobs = body.get("logprobs", False) is not False
    body["n"] = width
    if not shows_logprobs and not beams:
        body["logprobs"] = True if route == routes.CHAT else 0
    return BestOf(n, width, beams, shows_logprobs)


def _total_logprob(choice: Body) -> float:
    given = choice.get("logprobs") or {}
    each = given.get("token_logprobs") or [token["logprob"] for token in given.get("content") or ()]
    return float(sum(filter(None, each)))
