"""Whether podllm keeps an engine with a GPU's batch size full."""

from pathlib import Path

from benchmarks.loads import run_large_batch
from benchmarks.parts import Part
from benchmarks.parts.worker import PER_FORM, Contest
from benchmarks.queued_worker import FORMS
from benchmarks.report import Results, number, ratio, table, times

LARGE = Contest(run_large_batch, 256)
_SPEED, _CPU = "streamed_tokens_per_s", "queue_cpu_streamed"


def report(results: Results, _pictures: Path) -> str:
    ours = results["podllm"]
    bare = ours[f"{_SPEED} bare"]

    def row(form: str) -> list[str]:
        speed, cpu = ours.get(f"{_SPEED} {form}"), ours.get(f"{_CPU} {form}")
        return [form, number(bare), number(speed), times(ratio(speed, bare)), number(cpu)]

    header = [PER_FORM[_SPEED], "bare engine", "podllm", "of bare", PER_FORM[_CPU]]
    return table(header, map(row, FORMS))


PART = Part({"podllm": LARGE.podllm}, report, rounds=3)
