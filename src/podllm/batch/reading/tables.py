"""CSV and TSV files, as spreadsheets and people write them."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice, tee
from pathlib import Path

from podllm.batch.reading.columns import find_column, folded
from podllm.batch.reading.header import FENCE, Line, find_header
from podllm.batch.reading.records import RowReader
from podllm.batch.reading.row import Row
from podllm.system.text import format_of, unreadable

_HEAD_LINES = 100
_QUOTE_IT = 'Put quotes around the whole cell, and double ("") those inside it.'

csv.field_size_limit(2**31 - 1)


def read_table(
    path: Path, lines: Callable[[], Iterator[str]], reader: RowReader
) -> Iterator[tuple[int, Row]]:
    head = list(islice(lines(), _HEAD_LINES))
    if not (header := find_header(path, head, reader.named_column, reader.missing_column_message)):
        return
    names = _distinct(header.cells)
    if problem := reader.missing_column_message(header.names):
        raise unreadable(path, header.number, problem)
    prompt = find_column(header.names, reader.column) or header.names[0]
    for column in reader.template_columns or [prompt]:
        if [folded(name) for name in header.names].count(folded(column)) > 1:
            raise unreadable(path, header.number, f"two columns are named {column!r}. Rename one.")

    for line, cells in _records(path, islice(lines(), header.number, None), header):
        if not _filled(cells) or (cells == [FENCE] and head[0].startswith(FENCE)):
            continue
        counts = f"the header has {len(names)} cells and this row {len(cells)}."
        if _filled(header.cells[len(cells) :]) and format_of(path) != ".xlsx":
            advice = "Put double quotes around text with a line break, or add the empty cells."
            raise unreadable(path, line, f"{counts} {advice}")
        named = zip(header.cells, names, cells + [""] * len(names), strict=False)
        values = {name: cell for title, name, cell in named if cell or title.strip()}
        row = reader.from_table(values, prompt if len(header.names) == 1 else None)
        if _filled(cells[len(names) :]):
            row.problem = f"{counts} Put double quotes around text that holds {header.delimiter!r}."
        yield line, row


def _records(path: Path, lines: Iterable[str], header: Line) -> Iterator[tuple[int, list[str]]]:
    # Spaces after a delimiter belong to the prompt, unless the header is typed that way too.
    padded = len(header.cells) > 1 and header.cells[1].startswith(" ")
    lines, raw = tee(lines)
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=padded, strict=True)
    line = header.number + 1
    try:
        for cells in reader:
            end = header.number + reader.line_num
            if _look_like_rows(list(islice(raw, end + 1 - line)), header):
                cause = f"a double quote joins the lines up to {end}, which look like rows."
                advice = "If they are one cell, save the table as .xlsx or JSON."
                raise unreadable(path, line, f"{cause} {_QUOTE_IT} {advice}")
            yield line, cells
            line = end + 1
    except csv.Error:
        cause = "a cell begins with a double quote but does not end with one."
        raise unreadable(path, line, f"{cause} {_QUOTE_IT}") from None


def _look_like_rows(lines: list[str], header: Line) -> bool:
    """Whether the lines of one record are rows that two stray quotes have joined."""
    rows = [line.split(header.delimiter) for line in lines if line.strip()]
    if len(rows) < 2 or len(header.cells) < 2 or any(len(row) != len(header.cells) for row in rows):
        return False
    if header.delimiter == "\t":
        return all(row[0].strip() for row in rows)
    # Prose has commas too, so each line must also begin with a different id of the same form.
    ids = {row[0] for row in rows}
    return len(ids) == len(rows) and len({re.sub(r"\d+", "0", one) for one in ids}) == 1


def _filled(cells: list[str]) -> bool:
    return any(map(str.strip, cells))


def _distinct(cells: list[str]) -> list[str]:
    names: list[str] = []
    for number, cell in enumerate(cells, 1):
        name = cell.strip()
        names.append(name if name and name not in names else f"{name or 'column'} {number}")
    return names
