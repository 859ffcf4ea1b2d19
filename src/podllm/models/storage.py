"""Writing to a cache that may have no locks, links, permission bits or atomic rename.

RunPod's global volumes are like that. A writer fills a file under a name of its own, and only
finished content is put under a name that others read.
"""

import math
import os
import shutil
import tempfile
from pathlib import Path


def move(source: Path, target: Path) -> None:
    """Rename, or else copy in place, so that a reader of `target` never sees it shrink."""
    try:
        source.replace(target)
    except OSError:
        with (
            source.open("rb") as content,
            open(os.open(target, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as copy,
        ):
            shutil.copyfileobj(content, copy, 1 << 22)
            copy.truncate()
            os.fsync(copy.fileno())
        source.unlink(missing_ok=True)


def write_text(path: Path, text: str, scratch: Path) -> None:
    """Write through a temporary file in `scratch`, which must be on the same volume."""
    path.parent.mkdir(parents=True, exist_ok=True)
    fresh = scratch / f".{os.urandom(8).hex()}"
    fresh.write_text(text)
    move(fresh, path)


def size_of(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def is_writable(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"1")
    except OSError:
        return False
    return True


def free_bytes(folder: Path) -> float:
    """The free space. It is infinite on object storage, which may report a capacity of zero."""
    usage = shutil.disk_usage(folder)
    return usage.free if usage.total else math.inf
