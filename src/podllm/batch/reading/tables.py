"""CSV and TSV files, as spreadsheets and people write them."""

import csv
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from podllm.batch.reading.columns import find_column, folded
from podllm.batch.reading.header import FENCE, Line, find_header
from podllm.batch.reading.records import Row, RowReader
from podllm.system.text import read_lines, unreadable

_HEAD_LINES = 100

csv.field_size_limit(2**31 - 1)


def read_table(path: Path, encoding: str, reader: RowReader) -> Iterator[tuple[int, Row]]:
    head = list(islice(read_lines(path, encoding), _HEAD_LINES))
    if not (header := find_header(path, head, reader.named_column, reader.missing_column_message)):
        return
    names = _distinct(header.cells)
    if problem := reader.missing_column_message(header.names):
        raise unreadable(path, header.number, problem)
    prompt = find_column(header.names, reader.column) or header.names[0]
    for column in reader.template_columns or [prompt]:
        if [folded(name) for name in header.names].count(folded(column)) > 1:
            raise unreadable(path, header.number, f"two columns are named {column!r}. Rename one.")

    body = islice(read_lines(path, encoding), header.number, None)
    for line, cells in _records(path, body, header):
        if not _filled(cells) or (cells == [FENCE] and head[0].startswith(FENCE)):
            continue
        named = zip(header.cells, names, cells + [""] * len(names), strict=False)
        values = {name: cell for title, name, cell in named if cell or title.strip()}
        row = reader.from_table(values, prompt)
        if _filled(cells[len(names) :]):
            row.problem = (
                f"the row has {len(cells)} cells and the header {len(names)}. "
                f"Put double quotes around text that holds {header.delimiter!r}."
            )
        yield line, row


def _records(path: Path, lines: Iterable[str], header: Line) -> Iterator[tuple[int, list[str]]]:
    # Spaces after a delimiter belong to the prompt, unless the header is typed that way too.
    padded = len(header.cells) > 1 and header.cells[1].startswith(" ")
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=padded, strict=True)
    line = header.number + 1
    try:
        for cells in reader:
            yield line, cells
            line = header.number + reader.line_num + 1
    except csv.Error:
        raise unreadable(
            path,
            line,
            "a cell begins with a double quote but does not end with one. "
            'Put quotes around the whole cell, and double ("") those inside it.',
        ) from None


def _filled(cells: list[str]) -> bool:
    return any(map(str.strip, cells))


def _distinct(cells: list[str]) -> list[str]:
    names: list[str] = []
    for number, cell in enumerate(cells, 1):
        name = cell.strip()
        names.append(name if name and name not in names else f"{name or 'column'} {number}")
    return names
