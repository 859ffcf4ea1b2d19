"""Writes the results in the format that the output's extension names, and reads them back."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, BinaryIO

from podllm.batch.output import csv_file, json_file, parquet_file
from podllm.batch.output.table import Layout, Line, Lines
from podllm.batch.reading.parquet import parquet_records
from podllm.errors import InvalidRequest, ServerError

Results = Callable[[], Iterable[dict[str, Any]]]
"""Gives the results afresh each time, since they may not fit in memory."""


@dataclass(frozen=True)
class _Format:
    write: Callable[[BinaryIO, Lines, Layout], None]
    read: Callable[[Path], Iterator[Line]]
    is_table: bool = False


_FORMATS = {
    ".jsonl": _Format(json_file.write_lines, json_file.read),
    ".ndjson": _Format(json_file.write_lines, json_file.read),
    ".json": _Format(json_file.write_array, json_file.read),
    ".csv": _Format(csv_file.write, csv_file.read, is_table=True),
    ".parquet": _Format(parquet_file.write, parquet_records, is_table=True),
}


def is_table(output: Path) -> bool:
    return _FORMATS[output.suffix.lower()].is_table


def check_output(output: Path) -> None:
    if output.suffix.lower() not in _FORMATS:
        raise InvalidRequest(f"{output}: the extension must be one of {', '.join(_FORMATS)}.")
    if output.suffix.lower() == ".parquet":
        parquet_file.check_installed(output)
    if output.exists() and not output.is_file():
        raise InvalidRequest(f"{output} is not a file, so results cannot be written to it.")


def read_output(output: Path) -> Iterator[list[Line]]:
    """Yield each row's lines as they are stored: one in JSON, and one per sample in a table."""
    lines = _FORMATS[output.suffix.lower()].read(output)
    for _, group in groupby(lines, lambda line: line.get("index", line.get("id"))):
        yield list(group)


def has_failed(lines: list[Line]) -> bool:
    return bool(lines[0].get("error"))


def write_output(
    output: Path, results: Results, layout: Layout | None = None, *, mending: bool = False
) -> None:
    """Write the file atomically. With `mending`, `results` replace its failed rows."""
    form, table = _FORMATS[output.suffix.lower()], layout or Layout()

    def lines() -> Iterator[Line]:
        rows = (table.lines(result) if form.is_table else [result] for result in results())
        for row in _mended(output, rows) if mending else rows:
            yield from row

    target = output.resolve()
    unfinished = target.with_name(f".{target.name}.unfinished")
    try:
        with unfinished.open("wb") as file:
            copy_access(target, unfinished)
            form.write(file, lines, table)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(target)
    except OSError as error:
        raise ServerError(f"Cannot write {output}: {error.strerror or error}.") from None
    finally:
        unfinished.unlink(missing_ok=True)


def copy_access(output: Path, path: Path, also: int = 0) -> None:
    """Give `path` the mode and the group of `output`, where that exists and the disk keeps them."""
    with suppress(OSError, AttributeError):  # Windows has no chown.
        status = output.stat()
        path.chmod(status.st_mode | also)
        os.chown(path, -1, status.st_gid)


def _mended(output: Path, new_rows: Iterator[list[Line]]) -> Iterator[list[Line]]:
    for old in read_output(output):
        yield next(new_rows) if has_failed(old) else old
