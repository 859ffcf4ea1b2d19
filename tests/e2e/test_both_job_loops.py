"""RunPod's worker protocol has no documentation, so the SDK's own loop is its specification."""

import json
import re

import pytest

from tests.support.process import Process
from tests.support.queue import Queue
from tests.support.servers import FAKE

SLOTS = 3
ONE_TOKEN_A_CHUNK = {"stream": True, "max_batch_size": 1}
COMPLETION = {"prompt": "Count", "max_tokens": 3}
JOBS = {
    "native": {"prompt": "Zähle 数", "max_tokens": 3},
    "native-stream": {**COMPLETION, **ONE_TOKEN_A_CHUNK},
    "native-refused": {"prompt": "Count", "max_tokens": 10.5},
    "native-stream-failed": {**COMPLETION, **ONE_TOKEN_A_CHUNK, "prompt": "fail"},
    "openai": {"openai_route": "/v1/completions", "openai_input": COMPLETION},
    "openai-stream": {
        "openai_route": "/v1/completions",
        "openai_input": {**COMPLETION, "stream": True},
        "max_batch_size": 1,
    },
}


def record(job_loop):
    with Queue(poll_seconds=0.3, ping_ms=1000) as queue:
        # Two jobs stay, so that the others pass through the last slot one by one.
        staying = [queue.submit({"prompt": "stall"}, f"staying-{number}") for number in (0, 1)]
        variables = {"JOB_LOOP": job_loop, "MAX_CONCURRENCY": SLOTS, "USE_FULL_METRICS": False}
        with Process(*FAKE, "handler", **variables, **queue.environment) as worker:
            queue.wait_until(lambda: staying[1].taken_at and len(queue.calls("take")) > 1)
            queue.wait_until(lambda: "job_id" in queue.requests[-1].query)
            for job in [queue.submit(job_input, name) for name, job_input in JOBS.items()]:
                job.wait()
            for job in staying:
                queue.cancel(job)
                worker.wait_for(f"job={job.id} outcome=stopped")
        assert worker.wait() == 0
    return queue


@pytest.fixture(scope="module")
def ours():
    return record("podllm")


@pytest.fixture(scope="module")
def sdks():
    return record("sdk")


def test_more_slots_than_a_heartbeat_is_known_to_bear_are_given_with_a_warning():
    with (
        Queue() as queue,
        Process(*FAKE, "handler", MAX_CONCURRENCY=301, **queue.environment) as worker,
    ):
        worker.wait_for("MAX_CONCURRENCY is over 300")
        queue.wait_until(lambda: queue.calls("take"))
        assert queue.calls("take")[0].query["batch_size"] == "301"
        worker.popen.kill()


def described(request, *, without=()):
    headers = {
        name: value
        for name, value in request.headers.items()
        if name not in ("Host", "Content-Length", *without)
    }
    # In a developer's shell the SDK may name the tool that started it.
    headers["User-Agent"] = re.sub(r" \(via .*\)$", "", headers["User-Agent"])
    query = list(request.query.items())
    body = json.loads(request.body) if request.body else None
    return {
        "call": (request.method, request.path),
        "query": query,
        "headers": headers,
        "body": body,
    }


def uploads(queue, job_id):
    return [described(request) for request in queue.requests if request.job_id == job_id]


@pytest.mark.parametrize("job_id", ["native", "native-stream", "native-refused", "openai-stream"])
def test_uploads_are_the_same(ours, sdks, job_id):
    assert uploads(ours, job_id) == uploads(sdks, job_id) != []


def test_an_unstreamed_openai_job_differs_by_sending_only_its_result(ours, sdks):
    _chunk, result = uploads(sdks, "openai")
    assert uploads(ours, "openai") == [result | {"query": [("gpu", "any"), ("isStream", "false")]}]


def test_a_failed_stream_differs_by_its_last_chunk(ours, sdks):
    chunk, result = uploads(sdks, "native-stream-failed")
    last_chunk = chunk | {"body": {"output": json.loads(result["body"]["error"])}}
    assert uploads(ours, "native-stream-failed") == [chunk, last_chunk, result]


@pytest.mark.parametrize("kind", ["take", "stop"])
def test_polls_differ_only_by_the_sdks_stale_request_id(ours, sdks, kind):
    def polls(queue, **options):
        # How many slots are free when the staying jobs are cancelled is a matter of timing.
        calls = [
            call for call in queue.calls(kind) if call.at < queue.jobs["staying-0"].finished_at
        ]
        return {json.dumps(described(call, **options), sort_keys=True) for call in calls}

    assert polls(ours) == polls(sdks, without=["X-Request-ID"])
    assert len(polls(ours)) == {"take": 2, "stop": 1}[kind]  # A batch when idle, one when busy.


def test_heartbeats_are_the_same(ours, sdks):
    def first_naming_jobs(queue):
        ping = described(next(call for call in queue.calls("ping") if "job_id" in call.query))
        return ping | {"query": [(name, sorted(value.split(","))) for name, value in ping["query"]]}

    assert first_naming_jobs(ours) == first_naming_jobs(sdks)


def test_neither_holds_more_than_max_concurrency(ours, sdks):
    assert ours.most_held == sdks.most_held == SLOTS
