"""`Generator` and `podllm batch` against vLLM's own `LLM.generate`."""

from functools import partial
from pathlib import Path

from benchmarks.contenders.live_programs import Programs
from benchmarks.parts import Part
from benchmarks.report import ABSENT, Results, number, ratio, table, times

LABELS = {"generator": "`Generator.generate`", "batch": "`podllm batch`"}
LEAST_RATIO = 0.93


def report(results: Results, _pictures: Path) -> str:
    speeds = {name: figures["tokens_per_s"] for name, figures in results.items()}
    rows = [["vLLM's `LLM.generate`", number(speeds.get("llm")), ABSENT]]
    for name, label in LABELS.items():
        share = ratio(speeds.get(name), speeds.get("llm"))
        rows.append([label, number(speeds.get(name)), times(share)])
    return table(["", "tokens a second", "ratio"], rows)


def shortfalls(results: Results) -> list[str]:
    speeds = {name: figures["tokens_per_s"] for name, figures in results.items()}
    return [
        f"{label} does {share:.3f} of `LLM.generate`, and must do {LEAST_RATIO}."
        for name, label in LABELS.items()
        if (share := ratio(speeds.get(name), speeds.get("llm"))) and share < LEAST_RATIO
    ]


_PROGRAMS = Programs()
PART = Part(
    {
        "generator": partial(_PROGRAMS.measure, "local_engine", "generator"),
        "llm": partial(_PROGRAMS.measure, "llm_generate", "llm"),
        "batch": partial(_PROGRAMS.measure, "local_engine", "batch"),
    },
    report,
    rounds=3,
    close=_PROGRAMS.close,
    shortfalls=shortfalls,
)
