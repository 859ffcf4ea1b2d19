"""The loads and their figures. Loads are seeded, so every contender gets the same."""

import random
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from operator import attrgetter

Figures = dict[str, float]

_WORDS = "the a river city train morning story garden window music is was near under bright old"


@dataclass(frozen=True)
class Request:
    prompt: str
    max_tokens: int
    stream: bool
    pause_s: float
    """How long its caller waits before sending it."""

    @property
    def sampling(self) -> dict[str, int]:
        """Greedy and of a fixed length, so that every contender does the same work."""
        return {"max_tokens": self.max_tokens, "temperature": 0, "ignore_eos": True}


@dataclass(frozen=True)
class Answer:
    request: Request
    tokens: int
    first_token_s: float
    uploaded_bytes: int = 0

    def __post_init__(self) -> None:
        require_tokens(self.tokens, self.request.max_tokens)


@dataclass(frozen=True)
class Load:
    jobs: int
    tokens: tuple[int, int]
    stream: bool = True
    at_once: int | None = None
    """How many jobs the callers keep open. Without it, all are queued at the start."""
    longest_pause_s: float = 0

    def scaled(self, scale: float) -> "Load":
        return replace(self, jobs=max(2, round(self.jobs * scale)))

    def requests(self) -> list[Request]:
        chance = random.Random(f"{self.jobs} {self.tokens}")
        return [
            Request(
                " ".join(chance.choices(_WORDS.split(), k=16)),
                chance.randint(*self.tokens),
                self.stream,
                chance.uniform(0, self.longest_pause_s),
            )
            for _ in range(self.jobs)
        ]


WARM_UP = Load(jobs=60, tokens=(4, 12))
# The pauses keep arrivals from falling into step with a worker that polls on a timer.
FIRST_TOKEN = Load(jobs=30, tokens=(4, 4), at_once=1, longest_pause_s=0.1)
SHORT = Load(jobs=450, tokens=(4, 12), stream=False)
STREAMED = Load(jobs=150, tokens=(32, 224))
LARGE_BATCH = replace(STREAMED, jobs=600)
OFFLINE = Load(jobs=1000, tokens=(128, 128), stream=False)
OFFLINE_WARM_UP = Load(jobs=300, tokens=(8, 8), stream=False)


@dataclass(frozen=True)
class Outcome:
    answers: list[Answer]
    seconds: float
    queue_cpu_s: float = 0

    @property
    def tokens(self) -> int:
        return sum(answer.tokens for answer in self.answers)

    @property
    def tokens_per_s(self) -> float:
        return self.tokens / self.seconds

    @property
    def bytes_per_token(self) -> float:
        return sum(answer.uploaded_bytes for answer in self.answers) / self.tokens

    @property
    def queue_cpu_percent(self) -> float:
        return 100 * self.queue_cpu_s / self.seconds

    def first_token_ms(self, percentile: int) -> float:
        waits = [1000 * answer.first_token_s for answer in self.answers]
        return statistics.quantiles(waits, n=100, method="inclusive")[percentile - 1]


def require_tokens(got: int, wanted: int) -> None:
    """A contender that skips work must not look fast."""
    if got != wanted:
        raise RuntimeError(f"{wanted} tokens were asked for, and {got} came.")


Runners = Mapping[str, Callable[[Load], Outcome]]
"""Live contenders, by the word that ends the names of their figures."""


def _alternate(runners: Runners, load: Load, turns: int = 1) -> dict[str, Outcome]:
    """Run the load on each in turn, and keep each one's middle run.

    A shared host's speed changes within seconds, so runs that are compared must be neighbours.
    """
    runs = [{name: run(load) for name, run in runners.items()} for _ in range(turns)]
    return {
        name: sorted((turn[name] for turn in runs), key=attrgetter("seconds"))[turns // 2]
        for name in runners
    }


def run_serving_loads(runners: Runners, scale: float) -> Figures:
    _alternate(runners, WARM_UP.scaled(scale))
    single = _alternate(runners, FIRST_TOKEN.scaled(scale))
    short = _alternate(runners, SHORT.scaled(scale), turns=3)
    streamed = _alternate(runners, STREAMED.scaled(scale), turns=3)
    figures: Figures = {}
    for name in runners:
        figures |= {
            f"first_token_median_ms {name}": single[name].first_token_ms(50),
            f"first_token_p90_ms {name}": single[name].first_token_ms(90),
            f"short_jobs_per_s {name}": len(short[name].answers) / short[name].seconds,
            f"streamed_tokens_per_s {name}": streamed[name].tokens_per_s,
            f"bytes_per_token {name}": streamed[name].bytes_per_token,
            f"queue_cpu_short {name}": short[name].queue_cpu_percent,
            f"queue_cpu_streamed {name}": streamed[name].queue_cpu_percent,
        }
    return figures


def run_large_batch(runners: Runners, scale: float) -> Figures:
    _alternate(runners, WARM_UP.scaled(scale))
    figures: Figures = {}
    for name, outcome in _alternate(runners, LARGE_BATCH.scaled(scale)).items():
        figures[f"streamed_tokens_per_s {name}"] = outcome.tokens_per_s
        figures[f"queue_cpu_streamed {name}"] = outcome.queue_cpu_percent
    return figures


Loads = Callable[[Runners, float], Figures]


Generate = Callable[[list[str], dict[str, int]], int]
"""Answers prompts with some sampling parameters, and counts the tokens."""


def time_offline_load(count_generated: Generate, load: Load) -> Figures:
    requests = load.requests()
    began = time.perf_counter()
    tokens = count_generated([request.prompt for request in requests], requests[0].sampling)
    seconds = time.perf_counter() - began
    require_tokens(tokens, sum(request.max_tokens for request in requests))
    return {"tokens_per_s": tokens / seconds}
