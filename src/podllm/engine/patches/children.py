"""Runs first in each of the engine's processes, forked or spawned."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from vllm.v1.engine import utils
from vllm.v1.engine.core import EngineCoreProc
from vllm.v1.executor.multiproc_executor import WorkerProc

from podllm.system.patching import replaced, require
from podllm.system.processes import die_with_parent
from podllm.system.signals import reset_signals

require(
    "end the engine with the worker, and report why it failed",
    lambda: (EngineCoreProc.run_engine_core, WorkerProc.worker_main, utils.get_mp_context),
)
_vllm_core_main, _vllm_worker_main = EngineCoreProc.run_engine_core, WorkerProc.worker_main
_vllm_context = utils.get_mp_context

Hook = Callable[[], None]


@contextmanager
def supervised(report: Path, before: Hook, in_core: Hook, in_worker: Hook) -> Iterator[None]:
    """Have engines started in the block die with this process, and write failures to `report`.

    `before` runs once vLLM has built its front end, and may still change the start method.
    """

    def context(*args: Any, **kwargs: Any) -> Any:
        _vllm_context(*args, **kwargs)  # It writes its choice to a variable, and reads it there.
        before()
        return _vllm_context(*args, **kwargs)

    main = partial(_core_main, os.getpid(), report, in_core, in_worker)
    with (
        replaced(EngineCoreProc, "run_engine_core", staticmethod(main)),
        replaced(utils, "get_mp_context", context),
    ):
        yield


def _core_main(
    parent: int, report: Path, set_up: Hook, in_worker: Hook, /, *args: Any, **kwargs: Any
) -> None:
    # Ctrl-C goes to a whole process group, and running jobs are owed their grace.
    os.setsid()
    reset_signals()
    _supervise(parent, report, EngineCoreProc)
    set_up()
    WorkerProc.worker_main = staticmethod(partial(_worker_main, os.getpid(), report, in_worker))
    _vllm_core_main(*args, **kwargs)


def _worker_main(parent: int, report: Path, set_up: Hook, /, *args: Any, **kwargs: Any) -> None:
    _supervise(parent, report, WorkerProc)
    set_up()
    _vllm_worker_main(*args, **kwargs)


def _supervise(parent: int, report: Path, home: type[Any]) -> None:
    die_with_parent(parent)

    # The parent's own exception says only "see the log".
    def record_failure(record: logging.LogRecord) -> bool:
        error = record.exc_info and record.exc_info[1]
        if error and record.levelno >= logging.ERROR:
            with suppress(OSError), report.open("x") as file:  # The first is the root cause.
                file.write(f"{type(error).__name__}: {error}")
        return True

    # A filter, because vLLM replaces its loggers' handlers in each process.
    logging.getLogger(home.__module__).addFilter(record_failure)
