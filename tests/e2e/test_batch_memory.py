"""The command's memory does not grow with its rows. Run with `pytest -s` to see the figures.

Allocations are counted, since resident memory varies by more than a small leak would add.
"""

import re

import pytest
from pyarrow import parquet

from tests.batch.harness import Batch

pytestmark = pytest.mark.slow

FEW, MANY = 2560, 10_240
MOST_BYTES_A_ROW = 24  # Less than one int.


def peak_bytes(folder, rows):
    """Python's and Arrow's, in the command itself. Its engine is another process."""
    # Rows of a kilobyte, so that the fewer rows already fill every buffer.
    records = ({"id": row, "body": f"{row:x>1000}"} for row in range(rows))
    flags = ("--template", "json {body}", "--schema", '{"type": "object"}', "--max-tokens", 4)
    command = ("-m", "tests.batch.traced_batch")
    batch = Batch(folder, records, *flags, command=command, output="out.parquet")
    log = batch.run("--batch-size", 32, "--window", 64)
    assert parquet.read_metadata(batch.output).num_rows == rows
    python, arrow = map(int, re.search(r"Peaks: (\d+) (\d+)", log).groups())
    print(f"{rows:,} rows: {python:,} bytes in Python, {arrow:,} in Arrow")
    return python, arrow


def test_four_times_the_rows_take_no_more_memory(tmp_path):
    few, many = peak_bytes(tmp_path / "few", FEW), peak_bytes(tmp_path / "many", MANY)
    for before, after in zip(few, many, strict=True):
        assert before > 0
        assert (after - before) / (MANY - FEW) < MOST_BYTES_A_ROW
