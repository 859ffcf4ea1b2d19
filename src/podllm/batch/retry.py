"""`--retry-failed`: which rows of a finished output are done again."""

from collections.abc import Iterable
from itertools import zip_longest
from pathlib import Path

from podllm.batch.output import has_failed, is_table, read_output
from podllm.batch.output.table import Layout, Line
from podllm.batch.reading.row import Row
from podllm.batch.reading.template import as_text
from podllm.errors import InvalidRequest


def failed_rows(output: Path, rows: Iterable[Row], layout: Layout) -> set[int]:
    """Return the failed rows' indexes. All others must still answer the input as it is now."""
    if not output.exists():
        raise InvalidRequest(
            f"--retry-failed needs a finished output, and {output} does not exist."
        )
    failed = set()
    for row, lines in zip_longest(rows, read_output(output)):
        if row is None or lines is None:
            cause = f"it has {'more' if lines else 'fewer'} rows than the input"
        elif has_failed(lines):
            failed.add(row.index)
            continue
        elif not _answers(lines[0], row):
            cause = f"its row {row.index} does not answer the prompt that {row.place} gives now"
        elif not (row.is_request or layout.describes(lines[0], in_table=is_table(output))):
            cause = "it was not made with this --schema or --embed"
        else:
            continue
        raise InvalidRequest(
            f"The failed rows of {output} cannot be redone: {cause}. Add --retry-failed to the "
            "command that wrote it, or pass --overwrite in its place to redo every row."
        )
    return failed


def _answers(line: Line, row: Row) -> bool:
    if row.is_request:
        return bool(line.get("custom_id") == row.id)
    # CSV has apostrophes before what looks like a formula.
    return as_text(line.get("input")).replace("'", "") == as_text(row.input).replace("'", "")
