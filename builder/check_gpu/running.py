"""Runs the cases in a CUDA environment, and says how each differs from what was expected."""

import json
import subprocess
from collections.abc import Iterator
from pathlib import Path
from threading import Timer
from typing import Any

from builder.check_gpu import REPORT
from builder.check_gpu.cases import IMAGE_VARIABLES, QUESTIONS, USUAL, Start
from builder.check_gpu.driver import HOPPER, Driver, Gpu
from builder.check_gpu.models import write_models
from builder.tools import ROOT
from podllm.engine.start.caches import FOLDERS
from tests.support.environment import STAY_LOCAL

_HANG_SECONDS = 900


class Host:
    """A GPU host in `folder`: a driver, a home, and a volume with the models."""

    def __init__(self, python: Path, folder: Path) -> None:
        self._python, self._folder = python, folder
        self._volume, self._home = folder / "volume", folder / "home"
        self._driver = Driver(folder / "driver")
        write_models(self._volume)
        self.log = ""
        """What the last process printed."""

    def start(self, case: Start, *, is_image: bool) -> Iterator[str]:
        handler = ROOT / "handler.py"
        if case.before_run:
            code, handler = handler.read_text(), self._folder / "handler.py"
            handler.write_text(f"{case.before_run}\n{code}")
        given = {
            name: value.replace("{compat}", str(self._driver.compat))
            for name, value in case.variables.items()
        }
        given["MODEL_NAME"] = f"./{case.model}"
        if case.has_volume:
            given["MODEL_BASE_PATH"] = str(self._volume)
        given["WORKER_CLS"] = "builder.check_gpu.probe.Probe"
        report = self._run([handler, "--test_input", "{}"], case.gpu, case.count, given)

        yield from (f"the log lacks {words!r}" for words in case.says if words not in self.log)
        if (tries := self.log.count("The engine is started by")) != case.tries:
            yield f"the engine was started {tries} times, not {case.tries}"
        if (report is None) != (case.decided is None):
            yield "it was not refused" if report else "it did not reach the device"
        elif report:
            expected = USUAL | (case.decided or {})
            for name in () if is_image else case.image_only:
                del expected[name]
            yield from self._misjudged(report, expected)
            if case.has_volume:
                yield from self._unsaved_caches(report)
            if case.blocks_per_sequence:
                yield from _misfit(report["batch"], report["blocks"], case.blocks_per_sequence)

    def _misjudged(self, report: dict[str, Any], expected: dict[str, Any]) -> Iterator[str]:
        for name, value in expected.items():
            if report[name] != value:
                yield f"{name} is {report[name]!r}, not {value!r}"
        if f"The engine is started by {report['start']}" not in self.log:
            yield f"the log does not say that it was a {report['start']}"

    def _unsaved_caches(self, report: dict[str, Any]) -> Iterator[str]:
        for variable, name in FOLDERS.items():
            folder = Path(report["variables"].get(variable, ""))
            if not folder.match(f"{self._home}/.cache/podllm/*/{name}"):
                yield f"{variable} is {folder}, which is not saved to the volume"

    def ask(self) -> Iterator[str]:
        asked = [
            {
                "MODEL_NAME": f"./{question.model}",
                "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(question.count))),
                **question.variables,
            }
            for question in QUESTIONS
        ]
        reports = self._run(["-m", "builder.check_gpu.questions", json.dumps(asked)], HOPPER, 8, {})
        if reports is None:
            yield "podllm check gave no report"
            return
        for question, report in zip(QUESTIONS, reports, strict=True):
            answer = " ".join(report["errors"]) or report["automatic"].get("tensor_parallel_size")
            wanted = question.answer
            if not (wanted in str(answer) if isinstance(wanted, str) else wanted == answer):
                yield f"{question} got {answer!r}"

    def _run(self, arguments: list[Any], gpu: Gpu, count: int, variables: dict[str, str]) -> Any:
        """Return the process's report, or None if it ends without one."""
        environment = {
            **STAY_LOCAL,
            **IMAGE_VARIABLES,
            **self._driver.environment(gpu, count),
            "HOME": str(self._home),
            "HF_HUB_OFFLINE": "1",
            "PYTHONUNBUFFERED": "1",
            "TMPDIR": str(self._folder),  # The process is killed, and so cannot clean up.
            **variables,
        }
        self.log = ""
        with subprocess.Popen(
            [self._python, *arguments],
            cwd=self._volume,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        ) as process:
            watchdog = Timer(_HANG_SECONDS, process.kill)
            watchdog.start()
            try:
                for line in process.stdout or ():
                    if REPORT in line:
                        return json.loads(line.partition(REPORT)[2])
                    self.log += line
            finally:
                watchdog.cancel()
                process.kill()  # The engine's processes die with it.
        return None


def _misfit(batch: int, blocks: int, blocks_per_sequence: range) -> Iterator[str]:
    if blocks // batch not in blocks_per_sequence:
        yield f"a batch of {batch} does not suit the cache's {blocks} blocks"
