"""Finds the models and fetches their weights, in a child process."""

import multiprocessing
import os
import shutil
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from rich import filesize

from podllm.config import Findings
from podllm.models import cache, storage
from podllm.models.locate import CacheDirs, ResolvedModel, keep_found, locate_all
from podllm.models.page_cache import read_ahead
from podllm.models.refs import ModelRef
from podllm.system.memory import keep_freed_memory, memory_limit
from podllm.system.processes import Forked

_AT_ONCE = 8
_PROGRESS_EVERY = 0.5
_ROOT = Path("/")
_LEFT_FREE = 0.15
"""RunPod's SDK calls a host unfit that has under a tenth of its root disk free."""


class Download(Forked[None]):
    """The search starts at once. Leaving the `with` block stops it all; a later one resumes.

    The weights are fetched on `wait`. With `eager`, they follow the search at once if the disk
    allows. With `warm` too, weights that need no download are read into the page cache.
    """

    def __init__(
        self, refs: Sequence[ModelRef], caches: CacheDirs, eager: bool = False, warm: bool = False
    ) -> None:
        self._pipe, childs_end = multiprocessing.Pipe()
        with childs_end:
            super().__init__(lambda: _find_and_fetch(childs_end, refs, caches, eager, warm))

    def found(self, findings: Findings) -> list[ResolvedModel]:
        """Wait for the search. Call it once, before `wait`."""
        try:
            self.models = keep_found(self._pipe.recv(), findings)
        except EOFError:
            self.result()  # Raises what ended the child.
            raise
        self.pending = [transfer for resolved in self.models for transfer in resolved.pending]
        return self.models

    def wait(self, on_progress: Callable[[int, int], None]) -> None:
        """Fetch `pending`. `on_progress` gets the bytes here, from any worker, and the total."""
        with suppress(ConnectionError):  # An eager child may have finished.
            self._pipe.send(None)
        total, done = sum(transfer.file.size for transfer in self.pending), False
        while not done:
            done = self.done(_PROGRESS_EVERY)
            on_progress(sum(transfer.bytes_here() for transfer in self.pending), total)
        self.result()


def _find_and_fetch(
    parent: Connection, refs: Sequence[ModelRef], caches: CacheDirs, eager: bool, warm: bool
) -> None:
    _tune_for_xet()
    parent.send(outcomes := locate_all(refs, caches))
    found = [outcome for outcome in outcomes if isinstance(outcome, ResolvedModel)]
    eager = eager and found == outcomes
    if any(resolved.pending for resolved in found):
        if not (eager and _disk_allows(found)):
            parent.recv()
        fetch(found)  # What is written stays in the page cache.
    elif eager and warm:
        read_ahead(found)


def _tune_for_xet() -> None:
    """Turn on its high-performance mode, within a quarter of the memory, unless the user chose."""
    if not {"HF_XET_HIGH_PERFORMANCE", "HF_XET_HP"} & os.environ.keys():
        os.environ["HF_XET_HIGH_PERFORMANCE"] = "1"
        limit = str(memory_limit() // 4)
        os.environ.setdefault("HF_XET_RECONSTRUCTION_DOWNLOAD_BUFFER_LIMIT", limit)
    keep_freed_memory()  # Faulting in each piece's pages costs as much as hashing them.


def fetch(found: Sequence[ResolvedModel]) -> None:
    """Download the pending weights. Call it in a child: after a failure, its threads run on."""
    transfers = [transfer for resolved in found for transfer in resolved.pending]
    pool = ThreadPoolExecutor(_AT_ONCE)
    running = [pool.submit(transfer.run) for transfer in transfers]
    for finished in wait(running, return_when=FIRST_EXCEPTION).done:
        finished.result()
    # Only now, so that until here other workers still find a branch's older copy.
    for snapshot, ref in {(one.snapshot, one.ref) for one in transfers}:
        cache.write_ref(snapshot, ref)


def bytes_to_fetch(found: Sequence[ResolvedModel]) -> int:
    return sum(one.file.size - one.bytes_here() for resolved in found for one in resolved.pending)


def check_disk(found: Sequence[ResolvedModel], findings: Findings) -> None:
    for place, downloads in _by_cache(found).items():
        needed, free = bytes_to_fetch(downloads), storage.free_bytes(place)
        if needed > free:
            findings.error(
                f"The download needs {filesize.decimal(needed)} of disk, and {place} has "
                f"{filesize.decimal(int(free))} free. Enlarge the container disk or the volume, "
                "or set MODEL_BASE_PATH to a larger one."
            )


def _disk_allows(found: Sequence[ResolvedModel]) -> bool:
    """Whether the download leaves room enough for the disk checks that run meanwhile."""
    share = max(_LEFT_FREE, float(os.environ.get("RUNPOD_MIN_DISK_PERCENT") or 0) / 100)
    for place in _by_cache(found):
        is_root = place.stat().st_dev == _ROOT.stat().st_dev
        reserve = shutil.disk_usage(place).total * share if is_root else 0
        if storage.free_bytes(place) - bytes_to_fetch(found) < reserve:
            return False
    return True


def _by_cache(found: Sequence[ResolvedModel]) -> dict[Path, list[ResolvedModel]]:
    downloads = defaultdict(list)
    for resolved in found:
        if resolved.folder and resolved.pending:
            downloads[resolved.folder.parents[2]].append(resolved)
    return downloads
