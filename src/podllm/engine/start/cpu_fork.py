"""A speed-up: lets the CPU back end fork its engine.

vLLM spawns it there, so that OpenMP and the allocator are set up by the environment as each
process loads. A spawned process imports everything again, so the same is done here by calls.
"""

import ctypes
import os
import threading
import time
from importlib import import_module
from typing import Any

import torch

from podllm.system.fork_safety import METHOD
from podllm.system.memory import M_MMAP_THRESHOLD, M_TRIM_THRESHOLD
from podllm.vllm_releases import installed_version

_SECONDS_BETWEEN_TRIMS = 10

_forked = False
_core_threads: int | None = None
"""Set where the model runs in the core's own process."""


def enable(config: Any, *, executor_chosen: bool) -> None:
    from vllm.utils.ompmultiprocessing import OMPProcessManager

    global _forked, _core_threads
    _forked = True
    os.environ[METHOD] = "fork"
    torch.set_num_threads(1)  # An OpenMP pool does not survive a fork, so none may start.
    # One rank gets a process of its own only for that environment. It and the core would each
    # spin while waiting for the other, so it runs in the core, as it does on a GPU.
    placement = OMPProcessManager(config)
    if (
        config.parallel_config.world_size_across_dp == 1
        and placement.auto_setup
        and not executor_chosen
    ):
        config.parallel_config.distributed_executor_backend = "uni"
        _core_threads = len(placement.cpu_lists[0])


def set_up_core() -> None:
    if _core_threads:
        prepare_to_compute(_core_threads)


def set_up_worker() -> None:
    if not _forked:
        return
    if cores := os.environ.get("GOMP_CPU_AFFINITY"):
        os.sched_setaffinity(0, map(int, cores.split()))
    prepare_to_compute(int(os.environ.get("OMP_NUM_THREADS") or len(os.sched_getaffinity(0))))


def prepare_to_compute(threads: int) -> None:
    os.environ["OMP_NUM_THREADS"] = str(threads)
    torch.set_num_threads(threads)
    # Keep freed tensors' pages, as tcmalloc would, instead of faulting them in on every step.
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_THRESHOLD, 1 << 30)
    libc.mallopt(M_TRIM_THRESHOLD, 1 << 30)
    threading.Thread(target=_give_back_pages, args=[libc], name="trim", daemon=True).start()
    import_module("podllm.engine.patches.cpu_cache")
    if installed_version() == "0.32.0":
        import_module("podllm.engine.patches.cpu_ranks")


def _give_back_pages(libc: ctypes.CDLL) -> None:
    """Batches of changing size leave holes in the heap, which would otherwise only grow."""
    while True:
        time.sleep(_SECONDS_BETWEEN_TRIMS)
        libc.malloc_trim(0)
