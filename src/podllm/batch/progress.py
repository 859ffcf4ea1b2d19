"""The progress file: every result so far, kept beside the output until that is whole.

It is a stored format (docs/development/internals.md). `migration.py` opens version 1.
"""

import contextlib
import json
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, Self

from podllm.batch.results import Result
from podllm.errors import InvalidRequest, ServerError
from podllm.system import strict_json

_FORMAT = "podllm-batch-progress"
_VERSION = 2
_SYNC_SECONDS = 5
_START_AGAIN = "Pass --overwrite to start again."

Header = dict[str, Any]


def new_header(digest: str, rows: int, options: dict[str, Any]) -> Header:
    header = {"format": _FORMAT, "version": _VERSION, "input": digest, "rows": rows}
    read_back: Header = json.loads(strict_json.dumps({**header, "options": options}))
    return read_back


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
        self.header: Header = {}
        """The file's own, and after `begin` this batch's."""
        self.revisions: dict[str, str] = {}
        """Those of the model and the data set that the saved rows came from."""
        try:
            self._file = path.open("a+b", buffering=0)
        except OSError as error:
            raise InvalidRequest(f"Cannot write in {path.parent}: {error.strerror}.") from None
        self._synced = time.monotonic()
        self._holds_rows = True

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
        with self.path.open("rb") as file:
            # A header that was replaced is struck out, and the last one holds.
            for _, record in _records(file if file.peek(1)[:1] == b"#" else islice(file, 1)):
                if record.get("format") == _FORMAT:
                    self.header = record
        self.revisions = self.header.pop("revisions", {})
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()
        if not self._holds_rows:
            self.path.unlink(missing_ok=True)

    def begin(self, header: Header, *, overwrite: bool, on_saved: Callable[[Result], None]) -> None:
        """Take up the saved rows if they answer this very batch."""
        with self.path.open("rb") as file:
            file.readline()
            mismatch = _mismatch_message(self.header, header) if file.peek(1) else None
            if mismatch and not overwrite:
                raise InvalidRequest(f"{self.path} {mismatch} {_START_AGAIN}")
            for _, result in () if mismatch else _results(file):
                if result.index not in self.saved:
                    self.saved.add(result.index)
                    on_saved(result)
        self.header = header
        if self.saved:
            self._end_line()
        else:
            # Another batch's rows stay until the first new result, in case no engine starts.
            self._holds_rows, self.revisions = bool(mismatch), {}

    def record(self, revisions: Mapping[str, str]) -> None:
        """Note what the next results come from. Refuse what the saved ones did not come from."""
        if changes := _changes(self.revisions, {**self.revisions, **revisions}, self.revisions):
            raise InvalidRequest(
                f"{self.path} holds another model's answers: {changes}. "
                "Put that one back, or delete the file to start again."
            )
        if revisions.keys() - self.revisions.keys():
            self.revisions |= revisions
            if self.saved:
                self.replace_header(self.header)

    def save(self, results: Sequence[Result]) -> None:
        if not results:
            return
        if not self.saved:
            self._file.truncate(0)
            self._write_header()
        self._holds_rows = True
        records = ({"index": r.index, "failed": r.failed, "result": r.body} for r in results)
        self._write(b"".join(strict_json.dumps(r, spell_infinity=True) + b"\n" for r in records))
        for result in results:
            if result.index not in self.saved:
                self.saved.add(result.index)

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

    def results(self) -> Iterator[tuple[int, Result]]:
        """Yield each result with the offset of its line."""
        with self.path.open("rb") as file:
            yield from _results(file)

    def replace_header(self, header: Header) -> None:
        """Append the header, and then discard the first line, which is an earlier one."""
        self.header = header
        self._end_line()
        self._write_header()
        os.fsync(self._file.fileno())
        self.strike_out([0])

    def strike_out(self, offsets: Iterable[int]) -> None:
        """Invalidate each line with one byte, so that a crash cannot harm the others."""
        with self.path.open("r+b") as file:
            for offset in offsets:
                file.seek(offset)
                file.write(b"#")

    def _write_header(self) -> None:
        self._write(strict_json.dumps({**self.header, "revisions": self.revisions}) + b"\n")

    def _end_line(self) -> None:
        self._file.seek(-1, os.SEEK_END)
        if self._file.read(1) != b"\n":
            self._write(b"\n")

    def _write(self, data: bytes) -> None:
        try:
            while data:
                data = data[self._file.write(data) :]
            if time.monotonic() - self._synced > _SYNC_SECONDS:
                os.fsync(self._file.fileno())
                self._synced = time.monotonic()
        except OSError as error:
            raise ServerError(f"Cannot write {self.path}: {error.strerror}.") from None


def _records(lines: Iterable[bytes], offset: int = 0) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each whole object with its offset. A line that a crash tore is passed over."""
    for line in lines:
        with contextlib.suppress(ValueError):
            if isinstance(record := json.loads(line), dict):
                yield offset, record
        offset += len(line)


def _results(file: BinaryIO) -> Iterator[tuple[int, Result]]:
    for offset, record in _records(file, file.tell()):
        with contextlib.suppress(ValueError, KeyError, TypeError):
            yield offset, Result(int(record["index"]), record["result"], bool(record["failed"]))


def _mismatch_message(found: Header, wanted: Header) -> str | None:
    """Say why a file with this header cannot be resumed, or return None."""
    if not found:
        return "is not a progress file of podllm's."
    if found.get("version") not in range(1, _VERSION + 1):
        return f"has format version {found.get('version')}, which needs a newer podllm."
    then, now = found["options"], wanted["options"]
    changes = _changes(then, now, then.keys() | now.keys())
    is_same = all(found[key] == wanted[key] for key in ("version", "input"))
    if not is_same or (found["rows"] != wanted["rows"] and not changes):
        return "holds answers to a different input. Put the earlier input back to resume."
    return f"holds answers made with other options: {changes}." if changes else None


def _changes(then: Mapping[str, Any], now: Mapping[str, Any], names: Iterable[str]) -> str:
    return "; ".join(
        f"{name} was {_shown(then, name)} and is now {_shown(now, name)}"
        for name in sorted(names)
        if then.get(name) != now.get(name)
    )


def _shown(options: Mapping[str, Any], name: str) -> str:
    return json.dumps(options[name])[:200] if name in options else "unset"
