"""The command's memory does not grow with its rows. Run with `pytest -s` to see the figures.

Allocations are counted, since resident memory varies by more than a small leak would add.
"""

import json
import re

import pytest
from pyarrow import parquet

from tests.batch.harness import Batch
from tests.batch.traced_batch import ROWS_PER_SAMPLE

pytestmark = pytest.mark.slow

ROWS = 5120
WARM_UP_ROWS = 1536  # They fill every buffer and cache.
LAST_ROWS = 256  # They come from the last block of the file, which is smaller.
SAMPLES_COMPARED = 16
MOST_BYTES_A_ROW = 24  # Less than one int.


def bytes_a_row(samples):
    """Buffers fill and empty, so the low points near the start and the end are compared."""
    samples = samples[WARM_UP_ROWS // ROWS_PER_SAMPLE : -LAST_ROWS // ROWS_PER_SAMPLE]
    growth = min(samples[-SAMPLES_COMPARED:]) - min(samples[:SAMPLES_COMPARED])
    return growth / ((len(samples) - SAMPLES_COMPARED) * ROWS_PER_SAMPLE)


def test_no_pass_over_the_rows_keeps_anything_for_each(tmp_path):
    records = ({"id": row, "body": f"{row:x>2000}"} for row in range(ROWS))
    flags = ("--template", "json {body}", "--schema", '{"type": "object"}', "--max-tokens", 4)
    command = ("-m", "tests.batch.traced_batch")
    batch = Batch(tmp_path, records, *flags, command=command, output="out.parquet")
    log = batch.run("--batch-size", 8, "--window", 16)
    assert parquet.read_metadata(batch.output).num_rows == ROWS

    passes = [json.loads(samples) for samples in re.findall(r"Samples: (.*)", log)]
    assert len(passes) == 4, "checking, answering, finding the columns' types and writing"
    growth = [bytes_a_row(samples) for both in passes for samples in both]
    print("Bytes a row, in Python and in Arrow, for each pass:", *map(round, growth))
    assert max(growth) < MOST_BYTES_A_ROW
