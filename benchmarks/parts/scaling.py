"""Whether a token costs the worker more in a long answer, or among many jobs."""

from pathlib import Path

from benchmarks.conditions import MAX_CONCURRENCY, Conditions
from benchmarks.loads import WARM_UP, Figures, Load
from benchmarks.parts import Part
from benchmarks.queued_worker import FORMS, PODLLM, queued_worker
from benchmarks.report import ABSENT, Results, Target, number, ratio, table, times

MANY = 300
USUAL = f"128 tokens, {MAX_CONCURRENCY} at once"
LOADS = {
    USUAL: Load(jobs=150, tokens=(128, 128), at_once=MAX_CONCURRENCY),
    f"1,280 tokens, {MAX_CONCURRENCY} at once": Load(jobs=MAX_CONCURRENCY, tokens=(1280, 1280)),
    f"128 tokens, {MANY} at once": Load(jobs=MANY, tokens=(128, 128)),
}
NO_GROWTH = Target("≤", 1.1)  # A tenth is left for noise.


def measure(conditions: Conditions) -> Figures:
    figures = {}
    with queued_worker(PODLLM, conditions.with_room_for(MANY), MANY) as worker:
        for form in FORMS:
            worker.run(WARM_UP.scaled(conditions.scale), form)
            for name, load in LOADS.items():
                cpu_before = worker.own_cpu_s()
                outcome = worker.run(load.scaled(conditions.scale), form)
                cpu_us = 1e6 * (worker.own_cpu_s() - cpu_before)
                figures[f"cpu_us {name} {form}"] = cpu_us / outcome.tokens
                figures[f"bytes {name} {form}"] = outcome.bytes_per_token
                figures[f"tokens_per_s {name} {form}"] = outcome.tokens_per_s
    return figures


def report(results: Results, _pictures: Path) -> str:
    def row(name: str, form: str) -> list[str]:
        figures = results["podllm"]
        growth = ratio(figures[f"cpu_us {name} {form}"], figures[f"cpu_us {USUAL} {form}"])
        verdict = [ABSENT] * 2 if name == USUAL else [times(growth), NO_GROWTH.judge(growth)]
        kinds = ("tokens_per_s", "bytes", "cpu_us")
        return [name, form, *(number(figures[f"{kind} {name} {form}"]) for kind in kinds), *verdict]

    header = ["streamed load", "jobs", "tokens a second", "bytes per token"]
    header += ["worker's CPU per token, µs", "growth in CPU", "target"]
    return table(header, (row(name, form) for form in FORMS for name in LOADS))


PART = Part({"podllm": measure}, report, rounds=1)
