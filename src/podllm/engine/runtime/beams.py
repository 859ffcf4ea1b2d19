"""Beam search, scored as Transformers scores it.

vLLM's own always runs on to `max_tokens`. In 0.32 it also counts the prompt in a beam's length,
which all but voids `length_penalty`.
"""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from podllm.jobs.sampling import Sampling

NextTokens = Callable[[list[int]], Awaitable[Mapping[int, Any]]]
"""The likeliest tokens after a beam's, at least twice the width of them, each with a `logprob`."""


@dataclass(frozen=True)
class Beam:
    token_ids: list[int]
    positions: list[Mapping[int, Any]]
    logprob: float = 0.0
    ended: bool = False


async def beam_search(
    next_tokens: NextTokens, sampling: Sampling, end_tokens: Collection[int]
) -> list[Beam]:
    """Return the `n` best beams, best first."""

    def score(beam: Beam) -> float:
        return float(beam.logprob / len(beam.token_ids) ** sampling.length_penalty)

    width = sampling.width
    running, done = [Beam([], [])], list[Beam]()
    for _ in range(sampling.max_tokens or 0):
        steps = [asyncio.ensure_future(next_tokens(beam.token_ids)) for beam in running]
        try:
            options = await asyncio.gather(*steps)
        finally:
            for step in steps:
                step.cancel()
        candidates = [
            (beam.logprob + option.logprob, token_id, beam, position)
            for beam, position in zip(running, options, strict=True)
            for token_id, option in position.items()
        ]
        candidates.sort(key=lambda candidate: -candidate[0])
        longer = [
            Beam([*beam.token_ids, token], [*beam.positions, at], logprob, token in end_tokens)
            for logprob, token, beam, at in candidates[: 2 * width]
        ]
        done += [beam for beam in longer[:width] if beam.ended]
        done = sorted(done, key=score, reverse=True)[:width]
        running = [beam for beam in longer if not beam.ended][:width]
        if not running or (
            len(done) == width and (sampling.early_stopping or score(running[0]) <= score(done[-1]))
        ):
            break
    else:
        done += running
    return sorted(done, key=score, reverse=True)[: sampling.n]
