"""Plans a prompt's samples: how many the engine generates, and which the caller gets."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")

_GREEDY_BELOW = 1e-5  # vLLM's own threshold.


@dataclass(frozen=True)
class SamplePlan:
    """vLLM has no `best_of` and refuses a greedy `n`, so it is asked for `generated`, not `n`."""

    n: int
    generated: int
    beams: bool = False

    @property
    def copies(self) -> int:
        """How often each generated sample is returned."""
        return max(self.n // self.generated, 1)

    @property
    def selects(self) -> bool:
        """Whether only the best samples are returned, which are known only at the end."""
        return self.generated > self.n

    @property
    def needs_logprobs(self) -> bool:
        return self.selects and not self.beams

    def best(self, samples: list[T], logprobs: Callable[[T], Sequence[float]]) -> list[T]:
        """Return the `n` samples with the highest total logprob. Beams come in order already."""
        if not self.beams:
            samples = sorted(samples, key=lambda sample: -sum(logprobs(sample) or [-math.inf]))
        return samples[: self.n]


def plan_samples(n: int, best_of: int | None, temperature: float, *, beams: bool) -> SamplePlan:
    """Greedy samples are all alike, so one is generated and copied."""
    greedy = temperature < _GREEDY_BELOW and not beams
    return SamplePlan(n, 1 if greedy else best_of or n, beams)
