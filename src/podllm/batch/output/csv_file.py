"""Results as CSV that is safe to open in a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from podllm.batch.output.table import Layout, Line, Lines
from podllm.batch.reading.template import as_text
from podllm.system.text import read_lines

_FORMULA_SIGNS = "=+@＝＋－＠-"  # noqa: RUF001
_NEGATIVE_NUMBER = re.compile(r"\s*-\d+(\.\d+)?([eE][-+]?\d+)?\s*")
# A line of a list, a number or a rule, which calls no function and no program.
_HARMLESS_LINE = r"-[-\d ](?![^\r\n]*(\w\(|\|))"
# Where the list separator is a semicolon, Excel does not see our quotes. It then starts a cell at
# each semicolon and each line end.
_INNER_CELL = re.compile(f'(;|[\r\n](?!{_HARMLESS_LINE}))(?="*[{_FORMULA_SIGNS}])')


def write(file: BinaryIO, lines: Lines, layout: Layout) -> None:
    columns = [*(layout.columns | {name: None for line in lines() for name in line})]
    # Without the byte-order mark, Excel reads UTF-8 as Windows-1252.
    text = io.TextIOWrapper(file, "utf-8-sig", newline="")
    writer = csv.writer(text)
    writer.writerow(map(_cell, columns))
    for line in lines():
        writer.writerow([_cell(line.get(name)) for name in columns])
    text.detach()


def read(path: Path) -> Iterator[Line]:
    """Read the lines back, with cells that `write` leaves as they are."""
    for line in csv.DictReader(read_lines(path)):
        yield {name: _Written(cell or "") for name, cell in line.items() if name is not None}


class _Written(str):
    """A cell as it stands in a file, where a negative number has no mark before it."""


def _cell(value: Any) -> str:
    text = _INNER_CELL.sub(r"\1'", as_text(value))
    if type(value) is not str or _NEGATIVE_NUMBER.fullmatch(value):
        return text
    runs = text.lstrip().startswith(tuple(_FORMULA_SIGNS)) or text.startswith(("\t", "\r"))
    return f"'{text}" if runs else text
