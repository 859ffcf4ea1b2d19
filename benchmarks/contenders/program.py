"""Runs a contender that times itself: conditions go in as JSON, and figures come out as JSON."""

import json
import sys
from collections.abc import Callable
from dataclasses import asdict

from benchmarks.conditions import HANG_TIMEOUT_S, Conditions
from benchmarks.loads import Figures
from tests.support.process import Process

_MARK = "Figures: "


def run_program(name: str, conditions: Conditions, *arguments: str, **variables: str) -> Figures:
    given = json.dumps(asdict(conditions))
    with Process("-m", f"{__package__}.{name}", given, *arguments, **variables) as program:
        figures: Figures = json.loads(program.wait_for(_MARK + r"(\{.*\})", HANG_TIMEOUT_S)[1])
    return figures


def as_program(measure: Callable[..., Figures]) -> None:
    figures = measure(Conditions(**json.loads(sys.argv[1])), *sys.argv[2:])
    print(_MARK + json.dumps(figures))
