"""A file that is being downloaded, and whose turn it is to download it.

Each writer has a part of its own, `ETAG.RANDOM.incomplete`, so no outcome depends on the turns.
They only save effort and room, and need no locks: a writer keeps touching its part, and one that
has stood still is taken over.
"""

import glob
import os
import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from podllm.models import storage

PATIENCE = 15.0
"""Seconds that another worker's part may stand still before it is taken over."""


def parts_of(blob: Path) -> list[Path]:
    return list(blob.parent.glob(f"{glob.escape(blob.name)}*.incomplete"))


@contextmanager
def own_part(blob: Path, is_done: Callable[[], bool]) -> Iterator[Path]:
    """Wait for the turn, or until `is_done`. The part holds what an earlier writer left."""
    blob.parent.mkdir(parents=True, exist_ok=True)
    part = blob.with_name(f"{blob.name}.{os.urandom(8).hex()}.incomplete")
    try:
        while not (is_done() or _take_turn(blob, part)):
            time.sleep(random.uniform(0.01, 0.1) * PATIENCE)
        with _touching(part):
            yield part
    finally:
        with suppress(OSError):
            if storage.size_of(part) and not is_done():
                os.utime(part, (0, 0))  # The next worker need not wait.
            else:
                part.unlink()


def _take_turn(blob: Path, part: Path) -> bool:
    """Try to become the writer. Of two that try at once, at least one stands back."""
    part.write_bytes(b"")
    with suppress(FileNotFoundError):  # Another worker has just moved one.
        now = part.stat().st_mtime  # The volume's clock, which need not be this host's.
        others = [other for other in parts_of(blob) if other != part]
        if all(abs(now - other.stat().st_mtime) > PATIENCE for other in others):
            others.sort(key=storage.size_of)
            if others:
                _touch(others[-1])
                storage.move(others.pop(), part)
            for other in others:
                other.unlink()
            return True
    part.unlink(missing_ok=True)
    return False


@contextmanager
def _touching(part: Path) -> Iterator[None]:
    stop = threading.Event()

    def touch() -> None:
        while not stop.wait(PATIENCE / 5):
            _touch(part)

    thread = threading.Thread(target=touch, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def _touch(part: Path) -> None:
    with suppress(OSError):  # Where times cannot be set, writes still show.
        os.utime(part)
