"""Lets the CPU back end fork its engine.

vLLM spawns it there, so that OpenMP and the allocator are set up by the environment as each
process loads. A spawned process imports everything again, so the same is done here by calls.
"""

import ctypes
import os
import threading

import torch

_METHOD = "VLLM_WORKER_MULTIPROC_METHOD"
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

_forked = False


def wanted() -> bool:
    """Ask before vLLM builds its configuration, which overwrites the operator's choice."""
    return os.environ.get(_METHOD, "fork") == "fork" and threading.active_count() == 1


def enable() -> None:
    global _forked
    _forked = True
    os.environ[_METHOD] = "fork"
    torch.set_num_threads(1)  # An OpenMP pool does not survive a fork, so none may start.


def bind_worker() -> None:
    if not _forked:
        return
    if cores := os.environ.get("GOMP_CPU_AFFINITY"):
        os.sched_setaffinity(0, map(int, cores.split()))
    torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS") or len(os.sched_getaffinity(0))))
    # Keep freed tensors' pages, as tcmalloc would, instead of faulting them in on every step.
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 1 << 30)
    libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)
