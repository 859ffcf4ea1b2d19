"""Which processes are still there after a stop."""

import time

import psutil


def survivors(processes, timeout=30):
    """Wait for the processes to end, and return those that did not."""
    deadline = time.monotonic() + timeout
    alive = list(processes)
    while (alive := list(filter(_is_active, alive))) and time.monotonic() < deadline:
        psutil.wait_procs(alive, timeout=0.05)
    return alive


def _is_active(process):
    """An orphan stays a zombie until something reaps it, which in a container may be never."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
