"""Holds cached files to the hub's checksums, without reading the weights at every start.

A file that has matched gets a receipt, `verified/COMMIT/NAME` beside `snapshots`. It is trusted
until it is written to again, or shows what a host's crash leaves of data that had not reached the
disk: a shorter length or a hole. So no download has to wait for the disk.
"""

import hashlib
import json
import logging
import os
import re
from contextlib import suppress
from pathlib import Path

from podllm.models import files, storage

log = logging.getLogger(__name__)

_LARGEST_IN_GIT = 10 * 2**20
_LARGEST_ALWAYS_HASHED = 64 * 2**20


class Checksum:
    """Hashes a file to compare it with its etag: a SHA-256 in LFS, and otherwise a git id."""

    def __init__(self, etag: str, size: int) -> None:
        self._etag = etag
        in_git = b"blob %d\0" % size
        self._digests = []
        if re.fullmatch(r"[0-9a-f]{40}", etag):
            self._digests.append(hashlib.sha1(in_git, usedforsecurity=False))
        elif re.fullmatch(r"[0-9a-f]{64}", etag):
            self._digests.append(hashlib.sha256())
            if size <= _LARGEST_IN_GIT:
                self._digests.append(hashlib.sha256(in_git))

    def update(self, piece: bytes) -> None:
        for digest in self._digests:
            digest.update(piece)

    def read(self, path: Path) -> None:
        with path.open("rb") as file:
            while self._digests and (piece := file.read(1 << 22)):
                self.update(piece)

    def matches(self) -> bool:
        """Whether the content matches. True where a mirror's etag is no hash at all."""
        return not self._digests or any(one.hexdigest() == self._etag for one in self._digests)


def has_checksum(path: Path, etag: str, size: int) -> bool:
    if not path.is_file() or path.stat().st_size != size:
        return False
    checksum = Checksum(etag, size)
    checksum.read(path)
    return checksum.matches()


def write_listing(snapshot: Path, names: list[str]) -> None:
    """Say which files belong to the snapshot, and that from now on each needs a receipt."""
    if read_listing(snapshot) != names:
        storage.write_text(_listing(snapshot), json.dumps(names), snapshot.parents[1])


def read_listing(snapshot: Path) -> list[str]:
    try:
        return list(json.loads(_listing(snapshot).read_bytes()))
    except (OSError, ValueError):
        return []


def write_receipt(snapshot: Path, name: str, etag: str, size: int, matched: bool = True) -> None:
    is_sparse = _has_holes(snapshot / name)  # ZFS, for one, stores runs of zeros as holes.
    text = json.dumps({"etag": etag, "size": size, "matched": matched, "sparse": is_sparse})
    storage.write_text(_receipt(snapshot, name), text, snapshot.parents[1])


def has_receipt(snapshot: Path, name: str) -> bool:
    """Whether the file has matched its checksum, and has not been written to since."""
    try:
        file, receipt = (snapshot / name).stat(), _receipt(snapshot, name)
        noted = json.loads(receipt.read_bytes())
        is_unchanged = file.st_size == noted["size"] and file.st_mtime <= receipt.stat().st_mtime
        is_whole = noted.get("sparse") or not _has_holes(snapshot / name)
        return bool(noted["matched"] and is_unchanged and is_whole)
    except (OSError, ValueError, KeyError):
        return False


def is_intact(snapshot: Path, name: str, thorough: bool = False) -> bool:
    """Whether a file is intact. Weights are hashed only when `thorough` or suspect."""
    path = snapshot / name
    if not path.is_file():
        return False
    is_ours = _listing(snapshot).exists() or _receipt(snapshot, name).exists()
    trusted = has_receipt(snapshot, name) if is_ours else not _has_holes(path)
    is_small = bool(files.small_files([name])) and path.stat().st_size <= _LARGEST_ALWAYS_HASHED
    if trusted and not (thorough or is_small):
        return True
    if not (expected := _expected(snapshot, name)):
        return not is_ours
    matched = has_checksum(path, *expected)
    if not matched:
        log.warning("%s does not match its checksum, and will not be used.", path)
    if not (trusted and matched):
        with suppress(OSError):  # A read-only cache.
            write_receipt(snapshot, name, *expected, matched)
    return matched


def _expected(snapshot: Path, name: str) -> tuple[str, int] | None:
    """The etag and size. Without a receipt, a link's blob is named after the etag."""
    path = snapshot / name
    with suppress(OSError, ValueError, KeyError):
        noted = json.loads(_receipt(snapshot, name).read_bytes())
        return noted["etag"], noted["size"]
    return (path.readlink().name, path.stat().st_size) if path.is_symlink() else None


def _has_holes(path: Path) -> bool:
    """Whether a writable file is sparse, as after two downloads into one file."""
    with suppress(OSError, AttributeError), path.open("rb") as file:  # Windows cannot tell.
        return os.access(path, os.W_OK) and file.seek(0, os.SEEK_HOLE) < path.stat().st_size
    return False


def _listing(snapshot: Path) -> Path:
    return snapshot.parents[1] / "verified" / f"{snapshot.name}.json"


def _receipt(snapshot: Path, name: str) -> Path:
    return snapshot.parents[1] / "verified" / snapshot.name / name
