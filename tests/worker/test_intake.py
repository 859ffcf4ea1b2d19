"""Taking jobs: promptly, never too many, and politely when the queue is in trouble."""

import json
import threading

import pytest

from podllm.jobs.room import MIN_RAMP_STEP
from tests.support.queue import Fault
from tests.worker.scripted_worker import BATCH_SIZE
from tests.worker.scripts import HANG, do, result_only, streamed, whole

RUBBISH = [
    Fault(status=500),
    Fault(status=200, body=b"<html>Bad gateway</html>"),
    Fault(status=200, body=b"[1, 2]"),
    Fault(status=200, body=b'{"no": "id"}'),
    Fault(status=401),
]


@pytest.mark.parametrize("slots", [1, 7])
def test_every_slot_is_used_and_no_more(queue, start_worker, slots):
    queue.round_trip = 0.004
    jobs = queue.submit_all(streamed(*range(number % 4)) for number in range(20 * slots))
    start_worker(MAX_CONCURRENCY=slots)
    for number, job in enumerate(jobs):
        assert job.wait().output == list(range(number % 4))
        assert len(job.result_uploads) == 1
    assert queue.most_held == slots


@pytest.mark.parametrize("slots", [5, "auto"])
def test_one_poll_is_open_at_a_time(queue, start_worker, slots):
    queue.round_trip, queue.poll_seconds = 0.004, 600
    jobs = queue.submit_all(streamed(*range(number % 4)) for number in range(60))
    start_worker(MAX_CONCURRENCY=slots)
    for job in jobs:
        job.wait()
    for number in range(10):
        assert queue.submit(whole(number)).wait().output == [number]
    assert queue.most_open_polls == 1


def test_jobs_that_only_upload_take_no_room_but_are_bounded(queue, start_worker):
    stalled = threading.Event()
    queue.fault = lambda request: Fault(until=stalled) if request.kind == "done" else None
    jobs = queue.submit_all(result_only("a") for _ in range(100))
    start_worker()
    queue.wait_until(lambda: len(queue.calls("done")) >= BATCH_SIZE)
    queue.let_the_worker_settle()
    assert len(queue.held) == BATCH_SIZE
    stalled.set()
    assert all(job.wait().output == ["a"] for job in jobs)


def test_large_results_that_cannot_be_sent_stop_the_intake(queue, start_worker):
    stalled = threading.Event()
    queue.fault = lambda request: Fault(until=stalled) if request.kind == "done" else None
    jobs = queue.submit_all(result_only(do("text", 2000)) for _ in range(40))
    start_worker("intake.MOST_UNSENT_BYTES=1000")
    queue.wait_until(lambda: len(queue.calls("done")) >= MIN_RAMP_STEP)
    queue.let_the_worker_settle()
    assert len(queue.held) == MIN_RAMP_STEP
    stalled.set()
    assert all(job.wait().status == "COMPLETED" for job in jobs)


def test_jobs_that_never_reach_the_engine_do_not_keep_others_out(queue, start_worker):
    queue.submit_all(whole(HANG) for _ in range(MIN_RAMP_STEP))
    behind = queue.submit(whole("a"))
    start_worker()
    assert behind.wait().output == ["a"]


def test_connections_are_used_again(queue, start_worker):
    jobs = queue.submit_all(streamed("a", "b") for _ in range(100))
    start_worker(MAX_CONCURRENCY=2)
    for job in jobs:
        job.wait()
    assert len({request.port for request in queue.requests}) <= 5  # With stops and heartbeats.


def test_polls_slow_down_while_the_queue_answers_rubbish_and_then_recover(queue, start_worker):
    queue.inject("take", *RUBBISH, Fault(reset=True))
    job = queue.submit(whole("a"))
    start_worker()
    assert job.wait().output == ["a"]
    times = [request.at for request in queue.calls("take")]
    assert times[len(RUBBISH)] - times[0] >= 0.05 * (2 ** len(RUBBISH) - 1)


@pytest.mark.parametrize("status", [204, 400])
def test_a_queue_that_says_no_at_once_is_not_hammered(queue, start_worker, status):
    queue.fault = lambda request: Fault(status=status) if request.kind in ("take", "stop") else None
    start_worker()
    queue.wait_until(lambda: len(queue.calls("take")) > 5 and len(queue.calls("stop")) > 5)
    for kind in ("take", "stop"):
        calls = queue.calls(kind)
        assert calls[5].at - calls[1].at > 4 * 0.15


def test_a_poll_waits_as_long_as_the_queue_asks(queue, start_worker):
    queue.inject("take", Fault(status=429, headers={"Retry-After": "1"}))
    job = queue.submit(whole("a"))
    start_worker()
    assert job.wait().taken_at - queue.calls("take")[0].at >= 1


def test_malformed_jobs_do_not_cost_their_batch(queue, start_worker):
    entries = [
        b'"text"',
        b'{"input": {}}',
        b'{"id": "line\\nbreak", "input": {}}',
        b'{"id": "no-input"}',
        b'{"id": "deep", "input": %b}' % (b"[" * 5000 + b"]" * 5000),
        b'{"id": "digits", "input": %b}' % (b"9" * 5000),
        b'{"id": "bytes", "input": "\xff"}',
        json.dumps({"id": "good", "input": result_only("[" * 300)}).encode(),
    ]
    queue.inject("take", Fault(status=200, body=b"[%b]" % b",".join(entries)))
    start_worker()
    queue.wait_until(lambda: len(queue.calls("done")) == 5)
    results = {request.job_id: json.loads(request.body) for request in queue.calls("done")}
    assert results.pop("good") == {"output": ["[" * 300]}
    assert set(results) == {"no-input", "deep", "digits", "bytes"}
    assert all("invalid_request_error" in result["error"] for result in results.values())


def test_a_job_that_is_given_twice_runs_once(queue, start_worker):
    job = queue.submit(streamed("a", HANG), "twice")
    worker = start_worker()
    queue.wait_until(lambda: job.chunks)
    queue.submit(job.input, "twice")
    worker.wait_for("gave job twice twice")
    assert worker.log.count("Began twice") == 1


def test_a_retry_that_overtakes_the_reply_to_its_failure_runs(queue, start_worker):
    queue.inject("done", Fault(accepted=True, until=threading.Event()))
    start_worker()
    assert queue.submit(whole(do("crash")), "again").wait().status == "FAILED"
    assert queue.submit(whole("a"), "again").wait().output == ["a"]
