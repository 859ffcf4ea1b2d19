"""Copies a local cache folder to a shared volume and back, as one archive.

A volume may have no locks, atomic rename or chmod. So each archive is written once, from front to
back, under a name of its own. A reader takes the newest one whose checksums hold, and a writer
deletes older ones only when its own is whole.
"""

import logging
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from zipfile import ZipFile

log = logging.getLogger(__name__)

_ARCHIVE_NAME = re.compile(r"\d{8}-[0-9a-f]+\.zip")
_NOT_KEPT = (".lock", ".log")
_SECONDS_BETWEEN_LOOKS = 3.0


class FileState(NamedTuple):
    size: int
    mtime_ns: int


class CacheArchives:
    """The archives of `local` that lie in `folder`. No fault of the volume is raised."""

    def __init__(self, local: Path, folder: Path) -> None:
        self._local = local
        self._folder = folder

    def restore(self) -> None:
        """Add the files that the local folder lacks."""
        tried: set[Path] = set()
        # Listed anew each time, since another worker may have replaced the one that failed.
        while archive := max(self._archives() - tried, default=None):
            tried.add(archive)
            try:
                self._unpack(archive)
            except Exception as error:  # zipfile reports damage with many types of error.
                log.warning("The compile cache %s is damaged or unfinished: %s", archive, error)
            else:
                log.info("Restored the compile cache %s", archive)
                return

    def save(self) -> None:
        """Write an archive, unless the newest one holds every local file as it is now."""
        files = self._scan()
        try:
            if self._newest_holds(files) or self._write(files):
                log.info("The compile cache is up to date: %s", self._folder)
        except OSError as error:
            log.warning("The compile cache cannot be saved, so starts repeat the work: %s", error)

    def keep_saving(self, stops_within: Callable[[float], bool]) -> None:
        """Save now, whenever later changes have settled, and at the stop."""
        saved = seen = self._scan()
        self.save()
        stopping = False
        while not stopping:
            stopping = stops_within(_SECONDS_BETWEEN_LOOKS)
            before, seen = seen, self._scan()
            if seen != saved and (seen == before or stopping):
                self.save()
                saved = seen

    def _archives(self) -> set[Path]:
        try:
            return {path for path in self._folder.iterdir() if _ARCHIVE_NAME.fullmatch(path.name)}
        except OSError:
            return set()

    def _scan(self) -> dict[str, FileState]:
        files = {}
        for parent, _, names in os.walk(self._local):
            folder = os.path.relpath(parent, self._local)
            for name in names:
                if not name.endswith(_NOT_KEPT):
                    with suppress(FileNotFoundError):  # A library's own temporary file.
                        found = os.stat(f"{parent}/{name}")
                        state = FileState(found.st_size, found.st_mtime_ns)
                        files[f"{folder}/{name}".removeprefix("./")] = state
        return files

    def _unpack(self, archive: Path) -> None:
        self._local.mkdir(parents=True, exist_ok=True)
        with (
            ZipFile(archive) as packed,
            tempfile.TemporaryDirectory(dir=self._local.parent) as staging,
        ):
            files = []
            for entry in packed.infolist():
                file = Path(packed.extract(entry, staging))
                file.chmod(entry.external_attr >> 16 & 0o777)
                os.utime(file, ns=(int(entry.comment),) * 2)
                files.append(file)
            for file in files:
                target = self._local / file.relative_to(staging)
                if not target.exists():
                    target.parent.mkdir(parents=True, exist_ok=True)
                    file.replace(target)

    def _newest_holds(self, files: dict[str, FileState]) -> bool:
        if not files:
            return True
        with suppress(Exception), ZipFile(max(self._archives())) as packed:  # None, or damaged.
            same = (_crc(self._local / name) == packed.getinfo(name).CRC for name in files)
            return all(same) and not packed.testzip()
        return False

    def _write(self, files: dict[str, FileState]) -> bool:
        """Gives up if one of the files changes meanwhile, since it may be half written."""
        # Packed on the local disk, because zipfile goes back over what it has written.
        with tempfile.NamedTemporaryFile(dir=self._local.parent) as draft:
            with ZipFile(draft.name, "w", strict_timestamps=False) as packed:
                for name, state in files.items():
                    with suppress(FileNotFoundError):
                        packed.write(self._local / name, name)
                        # ninja rebuilds an object whose time is off by a nanosecond.
                        packed.getinfo(name).comment = b"%d" % state.mtime_ns
            if not files.items() <= self._scan().items():
                return False
            self._publish(Path(draft.name))
        return True

    def _publish(self, draft: Path) -> None:
        older = self._archives()
        # Numbered, since the clocks of workers differ.
        number = int(max(older).name.partition("-")[0]) + 1 if older else 1
        archive = self._folder / f"{number:08}-{os.urandom(8).hex()}.zip"
        self._folder.mkdir(parents=True, exist_ok=True)
        try:
            shutil.copyfile(draft, archive)
        except OSError:
            archive.unlink(missing_ok=True)
            raise
        for other in self._archives():
            if other < archive:
                other.unlink(missing_ok=True)


def _crc(file: Path) -> int:
    crc = 0
    with file.open("rb") as data:
        while block := data.read(2**20):
            crc = zlib.crc32(block, crc)
    return crc
