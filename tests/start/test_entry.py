import json
import os
import subprocess
import sys

import pytest

from tests.support.environment import child_environment
from tests.support.jobs import texts
from tests.support.process import ROOT, Process
from tests.support.servers import FAKE


def try_input(text, command=(*FAKE, "handler"), **variables):
    return subprocess.run(
        [sys.executable, *command, "--test_input", text],
        cwd=ROOT / "tests",
        env=child_environment(PYTHONPATH=ROOT, **variables),
        capture_output=True,
        text=True,
    )


@pytest.mark.engine
@pytest.mark.long
def test_a_handler_that_used_torch_prints_the_real_output_and_nothing_else(fast_model, tmp_path):
    handler = tmp_path / "handler.py"
    guardrail = "import torch; torch.ones(512, 512) @ torch.ones(512, 512)\n"
    handler.write_text(guardrail + (ROOT / "handler.py").read_text())
    job = {"input": {"prompt": "Hi", "max_tokens": 5, "ignore_eos": True, "stream": True}}
    done = try_input(json.dumps(job), [handler], MODEL_NAME=fast_model)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)[-1]["usage"] == {"input": 1, "output": 5}
    assert "by spawn, the slower way, because torch was imported" in done.stderr


def test_test_input_may_be_the_input_alone():
    assert texts(json.loads(try_input('{"prompt": "a", "max_tokens": 2}').stdout)) == [" 0 1"]


def test_a_failed_test_input_prints_its_error_and_exits_non_zero():
    done = try_input('{"input": {"prompt": "a", "top_p": 7}}')
    assert (done.returncode, json.loads(done.stdout)["error"]["param"]) == (1, "top_p")


def test_test_input_that_is_not_json_is_refused_before_the_model_loads():
    done = try_input("{oops", FAKE_LOAD_ERROR="The model was loaded.")
    assert done.returncode == 2
    assert "--test_input: is not JSON" in done.stderr


def test_a_start_that_hangs_is_given_up_and_names_its_phase(tmp_path):
    os.mkfifo(tmp_path / "gate")
    variables = {"FAKE_LOAD_GATE": tmp_path / "gate", "STARTUP_TIMEOUT": 3}
    with Process(*FAKE, "handler", "--port", 0, **variables) as worker:
        assert worker.wait() == 2
    assert "in the phase 'engine'" in worker.log
    assert "STARTUP_TIMEOUT" in worker.log
