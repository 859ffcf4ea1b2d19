"""What keeps a forked child from using CUDA or torch."""

import ctypes
import os
import sys
import threading

_CUDA_ERROR_NOT_INITIALIZED = 3

METHOD = "VLLM_WORKER_MULTIPROC_METHOD"


def may_fork() -> bool:
    """By the variable that vLLM reads. On a CPU, building its configuration overwrites that."""
    return os.environ.get(METHOD) != "spawn"


def cuda_is_open() -> bool:
    """Asks the driver, since torch counts neither its own `is_available()` nor other libraries."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(
        driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_ERROR_NOT_INITIALIZED
    )


def fork_hazard() -> str | None:
    """What the program has done that does not survive a fork. Ask before importing vLLM."""
    if cuda_is_open():
        return "CUDA was opened"
    # Its OpenMP pool cannot be seen from here, and a child that uses one hangs.
    if "torch" in sys.modules:
        return "torch was imported"
    return "a thread was started" if threading.active_count() > 1 else None
