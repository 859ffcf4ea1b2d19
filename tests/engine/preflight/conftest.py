import json
import os
import shutil
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pytest
from huggingface_hub import constants

from podllm.config import Config
from podllm.engine.start.clock import StartupClock
from podllm.engine.start.prepare import prepare
from podllm.engine.start.report import make_report
from podllm.system.processes import in_fork
from tests.support.hub import hub_in_this_process


@pytest.fixture(scope="session")
def parser():
    """vLLM is imported once. Each case then runs in a fork, which it may change as it likes."""
    with mock.patch.dict(os.environ):
        from podllm.engine.start.preflight.checks import Parser

        return Parser()


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with hub_in_this_process() as hub:
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        yield hub


@pytest.fixture
def check(parser, fast_model, hub):
    """What `podllm check --json` prints."""
    return lambda **environ: in_fork(
        lambda: make_report(Config({"MODEL_NAME": fast_model, **environ}))
    )


@pytest.fixture
def prepared(parser, fast_model, hub):
    """What `look` sees of the arguments and the warnings of a start."""

    def run(look, **variables):
        def start():
            config = Config({"MODEL_NAME": fast_model, **variables})
            with ExitStack() as children:
                return look(prepare(config, StartupClock(), children, lambda: None).args)

        return in_fork(start)

    return run


@pytest.fixture
def model_with(fast_model, tmp_path):
    """The fast model with another configuration. Its weights no longer fit, and are not read."""

    def make(**changes):
        folder = shutil.copytree(fast_model, tmp_path / "model", copy_function=os.symlink)
        config = json.loads(Path(fast_model, "config.json").read_text()) | changes
        (folder / "config.json").unlink()
        (folder / "config.json").write_text(json.dumps(config))
        return str(folder)

    return make
