"""handler.py on a queue, when its host, its start or its uploads go wrong."""

import threading

import psutil
import pytest

from tests.support.process import Process
from tests.support.queue import Fault, Queue
from tests.support.servers import FAKE
from tests.support.survivors import survivors

HANDLER_WITH_A_CHECK = """
import os, subprocess, sys, podllm, runpod
from tests.support import fake_podllm

@runpod.serverless.register_fitness_check
def disk_check():
    helper = subprocess.Popen([sys.executable, "-c", "import signal; signal.pause()"])
    with open(os.environ["PIDS"], "a") as pids:
        print(os.getpid(), helper.pid, file=pids)
    if os.environ.get("UNFIT"):
        raise RuntimeError("the disk is full")

fake_podllm.install()
podllm.run()
"""


@pytest.fixture
def queue():
    with Queue(poll_seconds=0.3) as queue:
        yield queue


def left_by_the_check(pids):
    started = pids.read_text().split()
    return survivors(process for process in psutil.process_iter() if str(process.pid) in started)


@pytest.mark.parametrize(
    "variables",
    [{}, {"JOB_LOOP": "sdk", "RUNPOD_ENDPOINT_ID": "endpoint"}, {"MAX_CONCURRENCY": "many"}],
)
def test_an_unfit_host_takes_no_job_and_leaves_nothing_running(queue, tmp_path, variables):
    job, pids = queue.submit({"prompt": "Hello"}), tmp_path / "pids"
    variables = {"PIDS": pids, "UNFIT": 1, **variables, **queue.environment}
    with Process("-c", HANDLER_WITH_A_CHECK, **variables) as worker:
        assert worker.wait() != 0
    assert "fitness check: disk_check | RuntimeError: the disk is full\n" in worker.log
    assert job.status == "IN_QUEUE"
    assert not queue.calls("take")
    assert [ping.query["status"] for ping in queue.calls("ping")] == ["unhealthy"]
    assert not left_by_the_check(pids)


@pytest.mark.parametrize("job_loop", ["podllm", "sdk"])
def test_a_fit_host_is_checked_once_outside_the_worker(queue, tmp_path, job_loop):
    job, pids = queue.submit({"prompt": "Hello", "max_tokens": 2}), tmp_path / "pids"
    variables = {"PIDS": pids, "JOB_LOOP": job_loop, **queue.environment}
    with Process("-c", HANDLER_WITH_A_CHECK, **variables) as worker:
        assert job.wait().status == "COMPLETED"
        checker, _helper = map(int, pids.read_text().split())
        assert checker != worker.pid
        assert not left_by_the_check(pids)


def test_a_mistyped_limit_of_the_checks_is_not_blamed_on_the_host(queue):
    job = queue.submit({"prompt": "Hello"})
    # The SDK reads its limits as it imports its checks, which stay off since they use the network.
    handler = (
        "import importlib, podllm, runpod; from tests.support import fake_podllm\n"
        "name = 'runpod.serverless.modules.rp_system_fitness'\n"
        "runpod.serverless.register_fitness_check(lambda: importlib.import_module(name))\n"
        "fake_podllm.install(); podllm.run()"
    )
    with Process("-c", handler, RUNPOD_MIN_DISK_PERCENT="5%", **queue.environment):
        message = job.wait().error["message"]
    assert message == "RUNPOD_MIN_DISK_PERCENT must be a number, got '5%'."


def test_a_failed_start_is_told_to_callers_without_its_secrets(queue):
    secrets = {"HF_TOKEN": "zq-hub-token", "VLLM_EXTRA_ARGS": "--hf-token zq-flag-token"}
    cause = "The hub refused zq-hub-token and zq-flag-token."
    job = queue.submit({"prompt": "Hello", "stream": True})
    variables = {"FAKE_LOAD_ERROR": cause, "LOG_LEVEL": "DEBUG", **secrets, **queue.environment}
    with Process(*FAKE, "handler", **variables) as worker:
        assert job.wait().error["type"] == "startup_error"
    assert worker.wait() != 0
    assert job.error["message"] == "The hub refused [hidden] and [hidden]."
    assert job.chunks == [{"error": job.error}]
    assert "zq-" not in worker.log


def test_a_stream_that_outruns_a_stalled_upload_fails_rather_than_fill_memory(queue):
    release = threading.Event()
    queue.inject("stream", Fault(until=release))
    job = queue.submit({"prompt": "wide", "stream": True, "max_tokens": 2000})
    with Process(*FAKE, "handler", MAX_RESULT_BYTES=200_000, **queue.environment):
        queue.wait_until(lambda: queue.calls("stream"))
        # The fake engine gives each job a token in turn, so a longer one outlasts the first.
        assert queue.submit({"prompt": "Count", "max_tokens": 2001}).wait().status == "COMPLETED"
        release.set()
        assert job.wait().error["type"] == "server_error"
    assert "MAX_RESULT_BYTES" in job.error["message"]
    assert job.chunks[-1] == {"error": job.error}
    assert job.uploaded_bytes < 2_000_000  # Of 40 MB.


def test_a_stream_beyond_every_limit_arrives_whole(queue):
    job = queue.submit({"prompt": "wide", "stream": True, "max_tokens": 600})
    with Process(*FAKE, "handler", **queue.environment):
        assert job.wait().output == [{"streamed_only": True, "usage": {"input": 1, "output": 600}}]
    assert max(len(upload.body) for upload in job.chunk_uploads) <= 1_000_000
    text = "".join(chunk["choices"][0]["text"] for chunk in job.chunks)
    assert text == "".join(f" {number}".ljust(10_000, ".") for number in range(600))
