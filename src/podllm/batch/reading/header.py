"""Finds a table's header and delimiter, below whatever title stands above it."""

import csv
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import mode

from podllm.batch.reading.columns import find_column, folded
from podllm.batch.reading.lookup import locate
from podllm.system.text import format_of, unreadable

FENCE = "```"
"""Surrounds a table that was copied from a chat or from Markdown."""

_DELIMITERS = ",;\t|"
_ONE_COLUMN = "\x1f"
"""A delimiter that text does not hold, so that a lone column keeps its unquoted commas."""
_SENTENCE = re.compile(r"\S+\s+\S+\s+\S|[.?!,\u3002\uff1f\uff01]$")
_USUAL_NAME = re.compile(
    r"(\w+_)?(sentence|review|comment|content|body|message|quer(y|ie)|tweet|post|description|title"
    r"|headline|abstract|document|passage|paragraph|article|phrase|utterance|ticket|feedback|line"
    r"|prompt|text|question|image|audio|file|file_?name|path|url)s?(_\w+)?"
)

ColumnCheck = Callable[[list[str]], str | None]
"""Says why a table with these columns has no prompt."""


@dataclass(frozen=True)
class Line:
    """One line of the file, as one delimiter splits it."""

    number: int
    cells: list[str]
    delimiter: str

    @property
    def names(self) -> list[str]:
        return [cell.strip() for cell in self.cells if cell.strip()]


def find_header(path: Path, head: list[str], column: str | None, check: ColumnCheck) -> Line | None:
    """Find the header among `head`, the file's first lines. An empty file has none."""
    is_sheet = format_of(path) == ".xlsx"
    readings = [_split(head, delimiter) for delimiter in ("," if is_sheet else _DELIMITERS)]
    if not all(readings):
        return None
    # A line that heads a table of its own width beats a title that just says "Text".
    ranked = [
        ((not _heads_table(line, lines[place + 1 :]), line.number, -len(line.cells)), line)
        for lines in readings
        for place, line in enumerate(lines)
        if (column and locate(line.names, column))
        or (not column and find_column(line.names, None) and not _is_data(line, lines[:place]))
    ]
    if ranked:
        _, header = min(ranked, key=lambda candidate: candidate[0])
    else:
        header = _only_column(path, readings, check)
    return header if is_sheet or len(header.cells) > 1 else replace(header, delimiter=_ONE_COLUMN)


def _split(head: list[str], delimiter: str) -> list[Line]:
    reader = csv.reader(head, delimiter=delimiter)
    lines = (Line(reader.line_num, cells, delimiter) for cells in reader)
    return [line for line in lines if line.names and not line.names[0].startswith(("sep=", FENCE))]


def _heads_table(line: Line, below: list[Line]) -> bool:
    return len(line.names) > 1 and len(line.cells) == mode(len(x.cells) for x in below or [line])


def _is_data(line: Line, above: list[Line]) -> bool:
    """Whether a header stands above this line, whose cell just happens to say "text"."""
    if not above or above[-1].number < line.number - 1:
        return False
    return len(above[-1].names) >= len(line.names) and _could_be_header(above[-1])


def _could_be_header(line: Line) -> bool:
    return not (_SENTENCE.search(line.names[0]) or line.names[0].startswith("# "))


def _only_column(path: Path, readings: list[list[Line]], check: ColumnCheck) -> Line:
    """Find the header of a table with one column of any name. Raises for every other table."""
    tables = [line for lines in readings for line in lines[:-1] if _heads_table(line, lines)]
    widest = min(readings, key=lambda lines: (lines[0].number, -len(lines[0].cells)))
    header, *below = [line for line in widest if not line.names[0].startswith("# ")] or widest
    header = min(tables, key=lambda line: line.number, default=header)
    if problem := check(header.names):
        raise unreadable(path, header.number, problem)
    may_be_title = below and below[0].number > header.number + 1 and _could_be_header(below[0])
    name = header.names[0]
    is_usual = len(header.names) > 1 or (" " not in name and _USUAL_NAME.fullmatch(folded(name)))
    if may_be_title or not _could_be_header(header) or not is_usual:
        raise unreadable(
            path,
            header.number,
            f"{name[:60]!r} may be a title or a prompt, and not a column's name. Add a line that "
            f'says prompt above the prompts or, if it is the name, use --column "{name[:60]}".',
        )
    return header
