"""The progress file: every result so far, kept beside the output until that is whole.

It is a stored format (docs/development/internals.md). Every later release must open version 1.
"""

import contextlib
import json
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, Self

from podllm.batch.results import Result
from podllm.errors import InvalidRequest, ServerError
from podllm.system import strict_json

_FORMAT = "podllm-batch-progress"
_VERSION = 1
_SYNC_SECONDS = 5
_START_AGAIN = "Pass --overwrite to start again."
_ONCE_DETECTED = ("cp1252", "utf-16-le", "utf-16-be")
"""Encodings that an earlier release read without `--encoding`, and so did not record."""


def progress_path(output: Path) -> Path:
    """Place progress beside the real output, so that each of its names meets the same lock."""
    by_name = output.with_name(f"{output.name}.progress")
    if not output.is_symlink():
        return by_name
    path = progress_path(output.resolve())
    if by_name.exists() and not path.exists():  # The first release kept it beside the link.
        shutil.move(by_name, path)
    return path


@dataclass
class SavedRows:
    """A set of row numbers. Rows finish nearly in order, so it stays small however many."""

    all_below: int = 0
    beyond: set[int] = field(default_factory=set)

    def add(self, index: int) -> None:
        self.beyond.add(index)
        while self.all_below in self.beyond:
            self.beyond.remove(self.all_below)
            self.all_below += 1

    def __contains__(self, index: int) -> bool:
        return index < self.all_below or index in self.beyond

    def __len__(self) -> int:
        return self.all_below + len(self.beyond)


class Progress:
    """Holds the file, locked against a second run, for the length of a `with` block."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.saved = SavedRows()
        self.failed = 0
        self.outdated = 0
        try:
            self._file = path.open("a+b", buffering=0)
        except OSError as error:
            raise InvalidRequest(f"Cannot write in {path.parent}: {error.strerror}.") from None
        self._synced = time.monotonic()
        self._holds_rows = True
        self._header = b""

    def __enter__(self) -> Self:
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self._file.close()
                raise InvalidRequest(f"Another podllm batch is writing {self.path}.") from None
            except OSError:
                pass  # Some network volumes have no locks.
        self._holds_rows = self.path.stat().st_size > 0
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()
        if not self._holds_rows:
            self.path.unlink(missing_ok=True)

    def begin(
        self,
        digest: str,
        rows: int,
        options: dict[str, Any],
        *,
        overwrite: bool,
        outdated: Callable[[Result], bool] = lambda _: False,
    ) -> None:
        """Take up the saved rows if they answer this very batch, but for the `outdated` ones."""
        header = {"format": _FORMAT, "version": _VERSION, "input": digest, "rows": rows}
        self._header = strict_json.dumps({**header, "options": options}) + b"\n"
        with self.path.open("rb") as file:
            first = file.readline()
            mismatch = _mismatch_message(first, json.loads(self._header)) if file.peek(1) else None
            if mismatch and not overwrite:
                raise InvalidRequest(f"{self.path} {mismatch} {_START_AGAIN}")
            if mismatch:
                return  # They stay until the first new result, in case the engine does not start.
            for offset, result in _results(file):
                if outdated(result):
                    self._strike_out(offset)
                else:
                    self._count(result)
        if not self.saved:
            self._holds_rows = False
            self._start_afresh()
        elif not self._ends_with_line_end():
            self._write(b"\n")

    def save(self, results: Iterable[Result]) -> list[Result]:
        """Append the results, and return those that were not there already."""
        new = [result for result in results if result.index not in self.saved]
        records = ({"index": r.index, "failed": r.failed, "result": r.body} for r in new)
        if not self.saved:
            self._start_afresh()
        self._holds_rows = True
        self._write(b"".join(strict_json.dumps(record) + b"\n" for record in records))
        for result in new:
            self._count(result)
        return new

    def in_order(self, rows: int) -> Iterator[dict[str, Any]]:
        """Yield each row's result once, in input order."""
        early: dict[int, int] = {}
        wanted = 0
        with self.path.open("rb") as file, self.path.open("rb") as behind:
            file.readline()
            for offset, result in _results(file):
                if result.index > wanted:
                    early.setdefault(result.index, offset)
                elif result.index == wanted:
                    yield result.body
                    wanted += 1
                while wanted in early:
                    behind.seek(early.pop(wanted))
                    yield next(_results(behind))[1].body
                    wanted += 1
        if wanted != rows:
            raise ServerError(f"{self.path} lacks the result of row {wanted}.")

    def discard(self) -> None:
        self._holds_rows = False

    def _strike_out(self, offset: int) -> None:
        """Invalidate a saved line with one byte, so that a crash cannot harm the others."""
        with self.path.open("r+b") as file:
            file.seek(offset)
            file.write(b"#")
        self.outdated += 1

    def _start_afresh(self) -> None:
        self._file.truncate(0)
        self._write(self._header)

    def _count(self, result: Result) -> None:
        if result.index not in self.saved:
            self.saved.add(result.index)
            self.failed += result.failed

    def _ends_with_line_end(self) -> bool:
        self._file.seek(-1, os.SEEK_END)
        return self._file.read(1) == b"\n"

    def _write(self, data: bytes) -> None:
        try:
            while data:
                data = data[self._file.write(data) :]
            if time.monotonic() - self._synced > _SYNC_SECONDS:
                os.fsync(self._file.fileno())
                self._synced = time.monotonic()
        except OSError as error:
            raise ServerError(f"Cannot write {self.path}: {error.strerror}.") from None


def _results(file: BinaryIO) -> Iterator[tuple[int, Result]]:
    """Yield each whole record with its offset. A line that a crash tore is passed over."""
    offset = file.tell()
    for line in file:
        with contextlib.suppress(ValueError, KeyError, TypeError):
            record = json.loads(line)
            yield offset, Result(int(record["index"]), record["result"], bool(record["failed"]))
        offset += len(line)


def _mismatch_message(first_line: bytes, wanted: dict[str, Any]) -> str | None:
    """Say why a file with this first line cannot be resumed, or return None."""
    try:
        found = json.loads(first_line)
    except ValueError:
        found = None
    if not isinstance(found, dict) or found.get("format") != _FORMAT:
        return "is not a progress file of podllm's."
    if found.get("version") != _VERSION:
        return f"has format version {found.get('version')}, which needs a newer podllm."
    then, now = found["options"], wanted["options"]
    if now.get("encoding") in _ONCE_DETECTED:
        then.setdefault("encoding", now["encoding"])
    changes = [
        f"{name} was {_shown(then, name)} and is now {_shown(now, name)}"
        for name in sorted(then.keys() | now.keys())
        if then.get(name) != now.get(name)
    ]
    if found["input"] != wanted["input"] or (found["rows"] != wanted["rows"] and not changes):
        return "holds answers to a different input. Put the earlier input back to resume."
    return f"holds answers made with other options: {'; '.join(changes)}." if changes else None


def _shown(options: dict[str, Any], name: str) -> str:
    return json.dumps(options[name])[:200] if name in options else "unset"
