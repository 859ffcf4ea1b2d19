"""How much memory there is, and giving what was freed back to the operating system."""

import ctypes
import gc
import sys
import threading
from contextlib import suppress
from pathlib import Path

import psutil

from podllm.system.threads import is_computing

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
_M_MMAP_MAX, _M_ARENA_MAX = -4, -8

_DELAY_SECONDS = 5
_scheduled = threading.Lock()
_GROWTH_WORTH_A_COLLECTION = 20 << 20
_KEPT_BY_A_THREAD = 4 << 20
_collected_size = 0
_LIMIT_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_OWN_BYTES = 4 << 30
"""About what a worker and its engine need for themselves."""


def memory_limit() -> int:
    """The container's memory in bytes. psutil sees only the host's."""
    limits = [psutil.virtual_memory().total]
    for file in _LIMIT_FILES:
        with suppress(OSError, ValueError):  # Absent, or "max".
            limits.append(int(Path(file).read_text()))
    return int(min(limits))


def fits_in_page_cache(size: int) -> bool:
    """Whether files of this size stay cached. Cached pages count against a container's limit."""
    return bool(size < 0.9 * min(psutil.virtual_memory().available, memory_limit() - _OWN_BYTES))


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks, not map each afresh. Call it before any thread starts."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        for option, value in {_M_ARENA_MAX: 1, _M_MMAP_MAX: 0, M_TRIM_THRESHOLD: 1 << 30}.items():
            libc.mallopt(option, value)


def release_memory_soon() -> None:
    """Return freed pages to the system in a few seconds. glibc keeps them until it is asked."""
    if _scheduled.acquire(blocking=False):
        timer = threading.Timer(_DELAY_SECONDS, _release)
        timer.daemon = True
        timer.start()


def _release() -> None:
    global _collected_size
    _scheduled.release()
    # A cycle can hold a whole job. But a pass over a large answer would pause every stream.
    collects = _size() > _collected_size + _GROWTH_WORTH_A_COLLECTION and not is_computing()
    if collects:
        gc.collect()
        sys._clear_type_cache()  # Each name in it can pin a megabyte of the heap.
    if hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.mallopt(M_TRIM_THRESHOLD, _KEPT_BY_A_THREAD)  # Else up to 64 MB, which no trim takes.
        libc.malloc_trim(0)
    _collected_size = _size() if collects else min(_size(), _collected_size)


def _size() -> int:
    return int(psutil.Process().memory_info().rss)
