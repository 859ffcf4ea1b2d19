"""Run with `pytest -s` to see the figures."""

import contextlib
import re
import subprocess
from pathlib import Path

from tests.batch.harness import Batch


def peak_megabytes(folder, rows):
    """The command's own highest resident memory. Its engine is another process."""
    records = ({"id": row, "prompt": f"Say something about {row}."} for row in range(rows))
    batch = Batch(folder, records, "--max-tokens", 1, "--batch-size", 64)
    with batch.start() as process:
        peak = 0
        while process.popen.returncode is None:
            if match := re.search(
                r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text()
            ):
                peak = int(match[1]) / 1000
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.popen.wait(0.05)
        assert process.wait() == 0, process.log
    assert batch.output.read_bytes().count(b"\n") == rows
    print(f"{rows:,} rows: {peak:.1f} MB")
    return peak


def test_memory_is_flat_from_20_000_to_200_000_rows(tmp_path):
    small = peak_megabytes(tmp_path / "small", 20_000)
    assert 0 < peak_megabytes(tmp_path / "large", 200_000) < small * 1.2
