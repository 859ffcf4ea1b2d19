"""Runs `podllm batch` as a user would."""

import contextlib
import json
import re

import psutil
import pytest

from tests.batch import loopback_only
from tests.support.process import Process

FAKE_BATCH = ("-m", "tests.batch.fake_batch")
REAL_BATCH = ("-m", "podllm", "batch")
SOME_SAVED = r"/[\d,]+ rows, .*tokens/s, [\d:]+ left\n"


def isolated(*command):
    """The command with no network but loopback, as Ray must be started."""
    if obstacle := loopback_only.obstacle():
        pytest.skip(f"Ray queries cloud metadata, and no network namespace can be made: {obstacle}")
    return ("-m", "tests.batch.loopback_only", *command)


class Batch:
    """One data set and its output, in a folder of their own."""

    def __init__(self, folder, rows, *flags, command=FAKE_BATCH, output="out.jsonl"):
        folder.mkdir(exist_ok=True)
        self.folder, self.flags, self.command = folder, flags, command
        self.input = folder / "rows.jsonl"
        self.input.write_text("".join(json.dumps(row) + "\n" for row in rows))
        self.source = self.input.name
        self.output = folder / output
        self.progress = folder / f"{output}.progress"

    def start(self, *flags, **variables):
        arguments = (self.source, "--output", self.output, *self.flags, *flags)
        return Process(*self.command, *arguments, cwd=self.folder, **variables)

    def run(self, *flags, expect=0, **variables):
        """Return the log of a run to its end."""
        with self.start(*flags, **variables) as process:
            assert process.wait() == expect, process.log
        assert "Traceback" not in process.log, process.log
        return process.log

    def results(self):
        return [json.loads(line) for line in self.output.read_bytes().splitlines()]

    def saved(self):
        """The whole records in the progress file."""
        return self.progress.read_bytes().count(b"\n") - 1


def batch_of(source, folder, *flags, **options):
    """A batch of a folder, or of a data set on the hub."""
    batch = Batch(folder, [], *flags, **options)
    batch.source = source
    return batch


def generated_tokens(log):
    return int(re.search(r"Generated ([\d,]+) tokens", log.splitlines()[-1])[1].replace(",", ""))


def engines(process):
    """The outermost process of each engine that `process` has started."""
    # A forked child has its parent's command line.
    found = {}
    for child in process.descendants():
        with contextlib.suppress(psutil.Error):
            if "podllm.start.local_child" in child.cmdline():
                found[child] = child.parent()
    return [child for child, parent in found.items() if parent not in found]
