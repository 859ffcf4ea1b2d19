"""The usual design, the bare engine and podllm, on the same serving loads."""

import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from multiprocessing.connection import Client
from pathlib import Path

from benchmarks.conditions import HANG_TIMEOUT_S, USUAL_BATCH, Conditions
from benchmarks.loads import Figures, Load, Loads, Outcome, run_serving_loads
from benchmarks.parts import Part
from benchmarks.queued_worker import FORMS, PODLLM, Form, queued_worker
from benchmarks.report import ABSENT, Results, number, ratio, table, times
from tests.support.process import Process

PER_WORKER = {"start_s": "start to first result, s", "memory_mb": "memory (PSS), MB"}
PER_FORM = {
    "first_token_median_ms": "first token, median, ms",
    "first_token_p90_ms": "first token, p90, ms",
    "short_jobs_per_s": "short jobs a second",
    "streamed_tokens_per_s": "streamed tokens a second",
    "bytes_per_token": "bytes uploaded per token",
    "queue_cpu_short": "the queue's CPU in short jobs, % of a core",
    "queue_cpu_streamed": "the queue's CPU in streams, % of a core",
}


@dataclass(frozen=True)
class Contest:
    loads: Loads
    batch_size: int
    """The engine's `MAX_NUM_SEQS`."""

    def worker(
        self,
        command: tuple[str, ...],
        forms: tuple[Form, ...],
        conditions: Conditions,
        beside_bare: bool = False,
    ) -> Figures:
        conditions = conditions.with_room_for(self.batch_size)
        with queued_worker(command, conditions) as worker:
            figures = {"start_s": worker.first_result_s()}
            runners: dict[str, Callable[[Load], Outcome]]
            runners = {form: partial(worker.run, form=form) for form in forms}
            with ExitStack() as stack:
                if beside_bare:
                    runners["bare"] = stack.enter_context(bare_engine(conditions))
                figures |= self.loads(runners, conditions.scale)
            # Only now, since a second engine would take a share of the libraries' pages.
            return {**figures, "memory_mb": worker.memory_mb()}

    def podllm(self, conditions: Conditions) -> Figures:
        return self.worker(PODLLM, FORMS, conditions, beside_bare=True)

    def baseline(self, conditions: Conditions) -> Figures:
        command = baseline_command(conditions.with_room_for(self.batch_size))
        figures = self.worker(command, ("OpenAI",), conditions)
        # It has one kind of job, which both of podllm's are held against.
        return {name.removesuffix(" OpenAI"): value for name, value in figures.items()}


@contextmanager
def bare_engine(conditions: Conditions) -> Iterator[Callable[[Load], Outcome]]:
    """Start the bare engine, and yield a function that runs a load on it."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = json.dumps(asdict(conditions)), f"{folder}/loads"
        with Process("-m", "benchmarks.contenders.bare_engine", *arguments) as program:
            program.wait_for("Waiting for loads", HANG_TIMEOUT_S)
            with Client(arguments[1]) as engine:

                def run(load: Load) -> Outcome:
                    engine.send(load)
                    outcome: Outcome = engine.recv()
                    return outcome

                yield run


def baseline_command(conditions: Conditions) -> tuple[str, ...]:
    return ("-m", "benchmarks.contenders.baseline", *conditions.flags)


def report(results: Results, _pictures: Path) -> str:
    def row(measure: str, label: str, form: Form | None = None) -> list[str]:
        baseline, figures = results.get("baseline", {}).get(measure), results.get("podllm", {})
        ours = figures.get(f"{measure} {form}" if form else measure)
        bare = figures.get(f"{measure} bare") or None  # It has no queue, and uploads nothing.
        shares = [ratio(ours, baseline), ratio(ours, bare) if measure.endswith("per_s") else None]
        return [label, form or ABSENT, *map(number, (baseline, bare, ours)), *map(times, shares)]

    rows = [row(*measure) for measure in PER_WORKER.items()]
    rows += [row(*measure, form) for measure in PER_FORM.items() for form in FORMS]
    header = ["measure", "jobs", "baseline", "bare engine", "podllm", "of baseline", "of bare"]
    return table(header, rows)


USUAL = Contest(run_serving_loads, USUAL_BATCH)
PART = Part({"baseline": USUAL.baseline, "podllm": USUAL.podllm}, report, rounds=3)
