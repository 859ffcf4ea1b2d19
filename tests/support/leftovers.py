"""Checks that processes have ended."""

import contextlib
import os
import select

import psutil


def assert_ended(processes, timeout=60):
    """Takes processes or their ids. An orphan counts as ended even where nothing reaps it."""
    assert processes, "there were no processes to watch"
    for pid in (getattr(process, "pid", process) for process in processes):
        with contextlib.suppress(ProcessLookupError):
            handle = os.pidfd_open(pid)
            ended, _, _ = select.select([handle], [], [], timeout)
            os.close(handle)
            assert ended, f"{psutil.Process(pid).cmdline()} is still running"
