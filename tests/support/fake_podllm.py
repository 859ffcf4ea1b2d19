"""`podllm` with `FakeEngine` in place of vLLM; with the word `handler` first, handler.py.

`FAKE_LOAD_GATE` names a FIFO that the load waits on, and `FAKE_LOAD_ERROR` makes the load fail.
"""

import os
import sys
from contextlib import contextmanager
from pathlib import Path

import podllm
import podllm.engine
from tests.support.fake_engine import FakeEngine


@contextmanager
def _open_fake(config, clock, host_checked):
    config.findings.raise_errors()
    host_checked()
    with clock.phase("engine"):
        if gate := os.environ.get("FAKE_LOAD_GATE"):
            print("Waiting at the gate", file=sys.stderr)
            Path(gate).read_bytes()
        if message := os.environ.get("FAKE_LOAD_ERROR"):
            raise podllm.StartupError(message)
    yield FakeEngine()


def install():
    podllm.engine.open_engine = _open_fake


if __name__ == "__main__":
    install()
    if sys.argv[1:2] == ["handler"]:
        del sys.argv[1]
        podllm.run()
    else:
        from podllm.cli import main

        main()
