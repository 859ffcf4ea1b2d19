"""Checks that processes have ended."""

import contextlib
import os
import select

import psutil


def assert_ended(processes, timeout=60):
    """An orphan counts as ended even where nothing reaps it, as in many containers."""
    assert processes, "there were no processes to watch"
    for process in processes:
        with contextlib.suppress(ProcessLookupError, psutil.NoSuchProcess):
            handle = os.pidfd_open(process.pid)
            ended, _, _ = select.select([handle], [], [], timeout)
            os.close(handle)
            assert ended, f"{process.cmdline()} is still running"
