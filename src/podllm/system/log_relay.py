"""In a JSON log, makes objects of what native code prints, which Python's streams never see.

It is a process, so that it outlives a crash of the printer and no thread precedes a fork.
"""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from podllm.system.logs import JSON_LOGS
from podllm.system.processes import KeptRunning, read_payload
from podllm.system.signals import STOP_SIGNALS, reset_signals

_STREAMS = (1, 2)


@contextmanager
def relaying_children() -> Iterator[None]:
    """Send the output of processes started in the block to a relay, which ends after the last."""
    if JSON_LOGS not in os.environ:
        yield
        return
    reader, writer = os.pipe()
    KeptRunning("log relay", ["-m", __name__], reader, reader)  # Its successor needs the reader.
    own = {fd: os.dup(fd) for fd in _STREAMS}
    for fd in _STREAMS:
        os.dup2(writer, fd)
    os.close(writer)
    try:
        yield
    finally:
        for fd, saved in own.items():
            os.dup2(saved, fd)
            os.close(saved)


def _relay(reader: int) -> None:
    with open(reader, errors="replace") as lines:
        for line in lines:
            if _is_entry(line):
                sys.stderr.buffer.write(line.encode())
                sys.stderr.buffer.flush()
            else:
                print(line.rstrip("\n"), file=sys.stderr)  # Here, that writes an object.


def _is_entry(line: str) -> bool:
    with suppress(ValueError):
        return line.startswith('{"time": ') and bool(json.loads(line))
    return False


if __name__ == "__main__":
    reset_signals(*STOP_SIGNALS)  # A supervisor may signal all processes, and the log goes on.
    _relay(read_payload())
