"""Fetches one file into a cache that several workers may share.

The hub's own client starts a broken download afresh, checks no hash, and waits for ever on a frozen
worker's lock. Here a file gets its name only once it has matched the hub's checksum.
"""

import errno
import os
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from podllm.errors import StartupError
from podllm.models import checksums, hub, storage
from podllm.models.part import own_part, parts_of
from podllm.models.refs import ModelRef

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES)
_CHECK_TURN_EVERY = 0.1
_WORTH_A_THREAD = 1 << 20


@dataclass(frozen=True)
class Transfer:
    """One file's download into a snapshot."""

    ref: ModelRef
    file: hub.RemoteFile
    snapshot: Path
    patience: float = hub.PATIENCE

    @property
    def path(self) -> Path:
        return self.snapshot / self.file.name

    @property
    def blob(self) -> Path:
        return self.snapshot.parents[1] / "blobs" / Path(self.file.etag).name

    def bytes_here(self) -> int:
        if self.file.size in map(storage.size_of, (self.path, self.blob)):
            return self.file.size
        return max(map(storage.size_of, parts_of(self.blob)), default=0)

    def is_done(self) -> bool:
        return checksums.has_receipt(self.snapshot, self.file.name)

    def run(self) -> None:
        """Bring the file into the snapshot, or see another worker do it."""
        with self._disk_errors_named():
            while not self.is_done():
                with own_part(self.blob, self.is_done) as part:
                    try:
                        self._bring(part)
                    except FileNotFoundError:
                        if part.exists():  # Otherwise another worker has taken it over.
                            raise

    def _bring(self, part: Path) -> None:
        if self.is_done():
            return
        file, place = self.file, self._place()
        # It may be here from another commit, from another program, or damaged.
        is_here = checksums.has_checksum(place, file.etag, file.size)
        if not is_here:
            if storage.size_of(place) == file.size:
                place.unlink()
            self._fill(part)
            if self.is_done():
                return
            storage.move(part, place)
        checksums.write_receipt(self.snapshot, file.name, file.etag, file.size)

    def _place(self) -> Path:
        """The blob that the snapshot links to or, on a volume without links, the file itself."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        link = Path(os.path.relpath(self.blob, self.path.parent))
        if self.path.is_symlink() and self.path.readlink() != link:
            self.path.unlink(missing_ok=True)
        with suppress(OSError):
            self.path.symlink_to(link)
        return self.blob if self.path.is_symlink() else self.path

    def _fill(self, part: Path) -> None:
        """Complete the part, and return once it matches the checksum."""
        writer = _Writer(part, self.file)

        def attempt() -> None:
            with self._disk_errors_named():
                writer.finish()

        hub.call_hub(attempt, self.ref, lambda: writer.furthest, self.patience)
        if writer.has_lost_turn:
            raise FileNotFoundError(part)

    @contextmanager
    def _disk_errors_named(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in _DISK_ERRORS:
                raise disk_error(error, self.ref, self.snapshot) from None
            raise


class _Writer:
    """Appends to a part and hashes what it appends, so that nothing is read back."""

    def __init__(self, part: Path, file: hub.RemoteFile) -> None:
        self._part, self._file = part, file
        self._checksum = checksums.Checksum(file.etag, file.size)
        self._checksum.read(part)
        self._size = self.furthest = part.stat().st_size
        self.has_lost_turn = False

    def finish(self) -> None:
        try:
            self._append()
        except FileNotFoundError:
            self.has_lost_turn = True
            return
        if self._size < self._file.size:
            raise ConnectionError(f"{self._file.name} ended early")
        if self._size > self._file.size or not self._checksum.matches():
            self._size, self._checksum = 0, checksums.Checksum(self._file.etag, self._file.size)
            raise ConnectionError(f"{self._file.name} does not match its checksum")

    def _append(self) -> None:
        if self._size >= self._file.size:
            return
        checked = time.monotonic()
        hashing: list[Future[None]] = []
        with (
            ThreadPoolExecutor(1) as hasher,
            self._part.open("r+b") as part,
            closing(hub.read_file(self._file, self._size)) as pieces,
        ):
            # Only if needed: ext4 makes a file that was emptied wait for the disk as it closes.
            if part.seek(0, os.SEEK_END) != self._size:
                part.truncate(part.seek(self._size))
            for piece in pieces:
                if time.monotonic() - checked > _CHECK_TURN_EVERY:
                    # A worker that was frozen must not write to what is now another's part.
                    self._part.stat()
                    checked = time.monotonic()
                part.write(piece)
                part.flush()
                if hashing:
                    hashing.pop().result()
                if len(piece) < _WORTH_A_THREAD:
                    self._checksum.update(piece)
                else:  # Beside the next piece's write, since each takes about as long.
                    hashing.append(hasher.submit(self._checksum.update, piece))
                self._size += len(piece)
                self.furthest = max(self.furthest, self._size)


def disk_error(error: OSError, ref: ModelRef, snapshot: Path) -> StartupError:
    return StartupError(
        f"{ref} cannot be saved under {snapshot.parents[2]}: {error.strerror}. "
        "Make room there, or set MODEL_BASE_PATH to a writable disk that is large enough."
    )
