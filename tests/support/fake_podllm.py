"""`podllm` with `FakeEngine` in place of vLLM; with the word `handler` first, handler.py.

`FAKE_LOAD_GATE` names a FIFO that the load waits on, and `FAKE_LOAD_ERROR` makes the load fail.
With `FAKE_FETCH` the model's files are found and fetched as in a real start.
"""

import os
import sys
from contextlib import contextmanager
from dataclasses import replace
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
    engine = FakeEngine()
    if os.environ.get("FAKE_FETCH"):
        engine.model = replace(
            engine.model, paths=dict.fromkeys(("model", "tokenizer"), _fetch(config))
        )
    yield engine


def _fetch(config):
    from podllm.engine.start.prepare import start_download

    with start_download(config, eager=True) as download:
        found = download.found(config.findings)
        config.findings.raise_errors()
        download.wait(lambda *_: None)
    return found[0].path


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
