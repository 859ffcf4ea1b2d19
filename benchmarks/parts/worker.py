"""The usual design, the bare engine and podllm, on the same serving loads."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.conditions import MAX_CONCURRENCY, ROUND_TRIP_S, Conditions
from benchmarks.contenders.program import run_program
from benchmarks.loads import Figures, run_serving_loads
from benchmarks.parts import Part
from benchmarks.queued_worker import FORMS, PODLLM, Form, queued_worker
from benchmarks.report import ABSENT, Results, Target, number, ratio, table, times


def measure_worker(
    command: tuple[str, ...], forms: tuple[Form, ...], conditions: Conditions
) -> Figures:
    with queued_worker(command, conditions, MAX_CONCURRENCY) as worker:
        figures = {"start_s": worker.first_result_s()}
        for form in forms:
            served = run_serving_loads(partial(worker.run, form=form), conditions.scale)
            figures |= {f"{name} {form}": value for name, value in served.items()}
        return {**figures, "memory_mb": worker.memory_mb()}


def measure_baseline(conditions: Conditions) -> Figures:
    command = ("-m", "benchmarks.contenders.baseline", *conditions.flags)
    figures = measure_worker(command, ("OpenAI",), conditions)
    # It has one kind of job, which both of podllm's are held against.
    return {name.removesuffix(" OpenAI"): value for name, value in figures.items()}


def measure_bare_engine(conditions: Conditions) -> Figures:
    figures = run_program("bare_engine", conditions)
    del figures["bytes_per_token"]  # It uploads nothing.
    return figures


@dataclass(frozen=True)
class Measure:
    name: str
    label: str
    must: Target
    aim: Target
    by_form: bool = True


_BARE, _BARE_AND_NETWORK = "bare engine", "above bare engine + network"
_FIRST_TOKEN = Target("≤", 0.6), Target("≤", 5, " ms", _BARE_AND_NETWORK)
MEASURES = [
    Measure("start_s", "start to first result, s", Target("≤", 0.6), Target("≤", 0.4), False),
    Measure("first_token_median_ms", "first token, median, ms", *_FIRST_TOKEN),
    Measure("first_token_p90_ms", "first token, p90, ms", *_FIRST_TOKEN),
    Measure("short_jobs_per_s", "short jobs a second", Target("≥", 4), Target("≥", 0.9, of=_BARE)),
    Measure(
        "streamed_tokens_per_s",
        "streamed tokens a second",
        Target("≥", 1),
        Target("≥", 0.95, of=_BARE),
    ),
    Measure("bytes_per_token", "bytes uploaded per token", Target("≤", 0.5), Target("≤", 0.2)),
    Measure("memory_mb", "memory (PSS), MB", Target("≤", 1), Target("≤", 0.8), False),
]


def judge_aim(aim: Target, ours: float | None, baseline: float | None, bare: float | None) -> str:
    if not aim.of:
        return aim.judge(ratio(ours, baseline))
    if ours is None or bare is None:
        return aim.judge(None)
    if aim.of == _BARE:
        return f"{aim.judge(ours / bare)} ({times(ours / bare)})"
    above = ours - bare - 1000 * ROUND_TRIP_S
    return f"{aim.judge(above)} ({above:.1f} ms)"


def row(results: Results, measure: Measure, form: Form | None) -> list[str]:
    baseline, bare = (results.get(name, {}).get(measure.name) for name in ("baseline", "bare"))
    ours = results.get("podllm", {}).get(f"{measure.name} {form}" if form else measure.name)
    gain = ratio(ours, baseline)
    return [
        measure.label,
        form or ABSENT,
        *map(number, (baseline, bare, ours)),
        times(gain),
        measure.must.judge(gain),
        judge_aim(measure.aim, ours, baseline, bare),
    ]


def report(results: Results, _pictures: Path) -> str:
    header = ["measure", "jobs", "baseline", _BARE, "podllm", "podllm / baseline", "target", "aim"]
    rows = (
        row(results, measure, form)
        for measure in MEASURES
        for form in (FORMS if measure.by_form else [None])
    )
    return table(header, rows)


PART = Part(
    {
        "baseline": measure_baseline,
        "bare": measure_bare_engine,
        "podllm": partial(measure_worker, PODLLM, FORMS),
    },
    report,
    rounds=3,
)
