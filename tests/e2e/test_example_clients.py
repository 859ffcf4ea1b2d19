import json
import re
import signal
import subprocess
import sys
from contextlib import ExitStack
from unittest import mock

import pytest

import podllm
from tests.support.environment import child_environment
from tests.support.models import SMOL
from tests.support.process import ROOT, Process
from tests.support.survivors import survivors

EXAMPLES = ROOT / "examples"


def run(*command, **variables):
    environment = child_environment(**variables)
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)


@pytest.mark.engine
def test_the_curl_script_waits_polls_and_streams(smol_server):
    done = run("sh", EXAMPLES / "curl.sh", ENDPOINT_URL=f"{smol_server.url}/v2/local")
    assert done.returncode == 0, done.stderr
    reports = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    assert ["Paris" in report["output"][0]["choices"][0]["text"] for report in reports] == [
        True
    ] * 2
    assert "data: [DONE]" in done.stdout


@pytest.mark.engine
@pytest.mark.parametrize(
    ("script", "prompt"),
    [
        ("stream_client.py", "The capital of France is"),
        ("openai_client.py", "What is the capital of France?"),
    ],
)
def test_a_python_client_prints_the_answer(smol_server, script, prompt):
    done = run(sys.executable, EXAMPLES / script, prompt, ENDPOINT_URL=smol_server.url)
    assert done.returncode == 0, done.stderr
    assert "Paris" in done.stdout


def test_the_streaming_client_reports_a_failed_job(fake_server):
    done = run(sys.executable, EXAMPLES / "stream_client.py", "fail", ENDPOINT_URL=fake_server.url)
    assert done.returncode == 1
    assert "The engine failed on this job." in done.stderr


@pytest.mark.engine
def test_the_quickstart_streams_prints_a_working_curl_line_and_ends_on_ctrl_c(fast_model, tmp_path):
    (tmp_path / ".env").write_text(f"MODEL_NAME={fast_model}\nPODLLM_API_KEY=quick-key\n")
    with Process(EXAMPLES / "quickstart.py", cwd=tmp_path) as quickstart:
        curl_line = quickstart.wait_for(r"  (curl .*)\n")[1]
        assert re.search(r"Once upon a time.{20}", quickstart.log, re.DOTALL)
        assert "The job failed" not in quickstart.log
        answer = json.loads(run("sh", "-c", curl_line, PODLLM_API_KEY="quick-key").stdout)
        assert answer["output"][0]["usage"] == {"input": 5, "output": 8}

        family = quickstart.descendants()
        for process in (quickstart.popen, *family):
            process.send_signal(signal.SIGINT)
        assert quickstart.wait() == 0
        assert "Traceback" not in quickstart.log
        assert not survivors(family)


def test_quickstarts_that_begin_together_each_get_a_port_and_end_when_the_start_fails():
    with ExitStack() as running:
        quickstarts = [
            running.enter_context(Process(EXAMPLES / "quickstart.py", STARTUP_TIMEOUT=0.01))
            for _ in range(3)
        ]
        for quickstart in quickstarts:
            assert quickstart.wait() != 0
            assert "Listening on" in quickstart.log
            assert "STARTUP_TIMEOUT" in quickstart.log


@pytest.mark.parametrize(
    ("environ", "added"),
    [
        ({}, {"MODEL_NAME": SMOL}),
        ({"MODEL_NAME": " "}, {"MODEL_NAME": SMOL}),
        ({"MODEL_NAME": "own"}, {}),
        ({"VLLM_EXTRA_ARGS": "--model own"}, {}),
    ],
)
def test_serve_supplies_its_default_model_only_where_none_is_named(monkeypatch, environ, added):
    monkeypatch.setattr("podllm.start.boot.read_environment", environ.copy)
    with (
        mock.patch("podllm.start.boot.Startup") as startup,
        mock.patch("podllm.start.boot.serve_http"),
    ):
        podllm.serve(SMOL)
    assert startup.call_args.args[0].environ == environ | added
