"""What befalls real vLLM's processes must never cost a job in silence."""

import itertools
import json
import os
import re
import signal
import threading
from contextlib import contextmanager

import pytest

from tests.support.models import make_fast_model
from tests.support.process import READY, ROOT, Process
from tests.support.queue import Fault, Queue
from tests.support.survivors import survivors

pytestmark = pytest.mark.engine

CONTEXT = 65_536
STALL_SECONDS = 60 if os.environ.get("TRITON_INTERPRET") else 3  # There one step may take seconds.
ENDLESS = {"prompt": "Once", "max_tokens": CONTEXT - 10, "temperature": 0, "ignore_eos": True}
ENDLESS_JOBS = [
    {**ENDLESS, "stream": True},
    {"openai_route": "/v1/completions", "openai_input": {**ENDLESS, "stream": True}},
    ENDLESS,
    {"openai_route": "/v1/completions", "openai_input": ENDLESS},
]
SHORT = {"prompt": "Once", "max_tokens": 2, "ignore_eos": True}
# The worker leads a process group, as under a shell, so that a signal can go to all of it.
IN_OWN_GROUP = (
    "import os, sys; os.setpgid(0, 0); os.execv(sys.executable, sys.orig_argv[:1] + sys.argv[1:])"
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_fast_model(tmp_path_factory.mktemp("long-model"), context=CONTEXT)


@contextmanager
def started(model, until=READY, **variables):
    with Queue() as queue:
        variables |= {"MODEL_NAME": model, **queue.environment}
        with Process("-c", IN_OWN_GROUP, ROOT / "handler.py", **variables) as worker:
            worker.wait_for(until)
            yield queue, worker


def openai_stream(tokens):
    body = {**ENDLESS, "max_tokens": tokens, "stream": True}
    return {"openai_route": "/v1/completions", "openai_input": body}


def run_endless_jobs(queue):
    jobs = queue.submit_all(ENDLESS_JOBS)
    queue.wait_until(lambda: jobs[0].chunk_uploads and all(job.taken_at for job in jobs))
    return jobs


def assert_told(jobs, cause):
    native_stream, openai_stream, *_ = jobs
    for job in jobs:
        assert job.error["type"] == "server_error"
        assert re.search(cause, job.error["message"]), job.error
    assert native_stream.chunks[-1] == {"error": native_stream.error}
    last_event = re.findall("data: ({.*)", openai_stream.chunks[-1])[-1]
    assert json.loads(last_event) == {"error": openai_stream.error}


@pytest.fixture(scope="class")
def running(model):
    one_slot = {"MAX_NUM_SEQS": 1, "MAX_NUM_BATCHED_TOKENS": 4, "MAX_CONCURRENCY": 4}
    with started(model, ENGINE_STALL_TIMEOUT=STALL_SECONDS, **one_slot) as running:
        yield running


class TestAnEngineWithOneSlot:
    """The tests share a worker, which the last of them ends."""

    @pytest.mark.parametrize("uploading", [False, True])
    @pytest.mark.parametrize("job_input", ENDLESS_JOBS[:2])
    def test_a_cancelled_stream_leaves_the_engine(self, running, job_input, uploading):
        queue, _ = running
        if uploading:
            queue.inject("stream", Fault(accepted=True, until=threading.Event()))
        job = queue.submit(job_input)
        queue.wait_until(lambda: job.chunk_uploads)
        self.assert_makes_room(queue, job)

    @pytest.mark.parametrize("job_input", ENDLESS_JOBS[2:])
    def test_a_cancelled_unstreamed_job_leaves_the_engine(self, running, job_input):
        queue, _ = running
        job = queue.submit(job_input)
        metrics = iter(lambda: queue.submit({"route": "/metrics"}).wait().output[0], None)
        next(text for text in metrics if re.search(r"vllm:num_requests_running\S* 1", text))
        self.assert_makes_room(queue, job)

    def assert_makes_room(self, queue, job):
        waiting = queue.submit(SHORT)
        queue.wait_until(lambda: waiting.taken_at)
        queue.cancel(job)
        assert waiting.wait(60).output[0]["usage"]["output"] == 2
        assert not job.result_uploads

    def test_a_long_prefill_and_the_wait_behind_it_are_no_freeze(self, running):
        queue, _ = running
        for doublings in itertools.count():
            prompt = [100 + doublings] * (2000 << doublings)
            long, behind = queue.submit_all([{**SHORT, "prompt": prompt}, SHORT])
            assert long.wait().status == behind.wait().status == "COMPLETED"
            if long.finished_at - long.taken_at > STALL_SECONDS + 1:
                break

    def test_a_slow_upload_is_no_freeze(self, running):
        queue, _ = running
        queue.inject("stream", Fault(delay=STALL_SECONDS + 1))
        assert queue.submit({**SHORT, "stream": True}).wait().status == "COMPLETED"

    def test_a_stream_outlasts_a_freeze_of_all_processes(self, running):
        queue, worker = running
        job = queue.submit(openai_stream(300))
        queue.wait_until(lambda: job.chunk_uploads)
        with worker.frozen(min(STALL_SECONDS, 3) + 0.5):
            queue.drop_connections(silently=True)
        assert job.wait().chunks == job.output
        assert queue.submit(SHORT).wait(60).status == "COMPLETED"

    def test_a_lost_reply_fails_an_openai_stream_and_not_its_result(self, running):
        queue, _ = running
        queue.inject("stream", Fault(accepted=True, reset=True))
        job = queue.submit(openai_stream(20)).wait()
        first, last = job.chunks
        assert first == job.output[0]
        assert last.startswith('data: {"error"')
        assert job.output[-1].endswith("data: [DONE]\n\n")

    def test_a_freeze_fails_the_running_jobs_and_burns_no_queued_one(self, running):
        queue, worker = running
        jobs, queued = run_endless_jobs(queue), queue.submit(SHORT)
        processes = worker.descendants()
        worker.engine().suspend()
        assert worker.wait() != 0
        assert_told(jobs, "ENGINE_STALL_TIMEOUT")
        assert queued.status == "IN_QUEUE"
        assert not survivors(processes)


def test_a_dead_engine_fails_the_running_jobs_and_burns_no_queued_one(model):
    with started(model, MAX_CONCURRENCY=4) as (queue, worker):
        jobs, queued = run_endless_jobs(queue), queue.submit(SHORT)
        processes = worker.descendants()
        worker.engine().kill()
        assert worker.wait() != 0
        assert_told(jobs, "(?i)engine")
        assert queued.status == "IN_QUEUE"
        assert not survivors(processes)


def test_sigterm_under_load_ends_every_job_and_every_process(model):
    with started(model, MAX_CONCURRENCY=6, SHUTDOWN_GRACE=6) as (queue, worker):
        endless = run_endless_jobs(queue)
        others = queue.submit_all({**SHORT, "max_tokens": 8, "stream": True} for _ in range(500))
        others[3].wait()
        processes = worker.descendants()
        os.killpg(worker.pid, signal.SIGTERM)
        assert worker.wait() == 0
        assert_told(endless, "Retry")
        assert {job.status for job in others} == {"COMPLETED", "IN_QUEUE"}
        assert not survivors(processes)


@pytest.mark.long
def test_sigterm_while_the_engine_loads_takes_no_job_and_leaves_no_process(model):
    with started(model, until="Initializing a V1 LLM engine") as (queue, worker):
        job = queue.submit(SHORT)
        processes = worker.descendants()
        worker.popen.terminate()
        assert worker.wait() == 0
        assert job.status == "IN_QUEUE"
        assert "Traceback" not in worker.log
        assert not survivors(processes)


@pytest.mark.long
def test_under_the_sdks_loop_jobs_are_answered_and_a_dead_engine_ends_the_worker(model):
    with started(model, JOB_LOOP="sdk", MAX_CONCURRENCY=4) as (queue, worker):
        native, openai = queue.submit_all(
            [{**SHORT, "stream": True}, {"openai_route": "/v1/completions", "openai_input": SHORT}]
        )
        assert native.wait().output[-1]["usage"]["output"] == 2
        assert openai.wait().output[0]["usage"]["completion_tokens"] == 2

        jobs, queued = run_endless_jobs(queue), queue.submit(SHORT)
        processes = worker.descendants()
        worker.engine().kill()
        assert worker.wait() != 0
        assert [job.error["type"] for job in jobs] == ["server_error"] * 4
        assert queued.status == "IN_QUEUE"
        assert not survivors(processes)
