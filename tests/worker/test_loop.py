"""How the loop ends: on a signal, on a broken engine, and after a failed start."""

import signal
import threading
from itertools import pairwise

import pytest

from tests.support.queue import Fault
from tests.support.survivors import survivors
from tests.worker.scripts import HANG, do, streamed, whole


def test_sigterm_lets_held_jobs_finish_and_takes_no_more(queue, start_worker, tmp_path):
    gate = tmp_path / "gate"
    *running, queued = queue.submit_all(
        streamed("a", do("wait_for_file", str(gate)), "b") for _ in range(4)
    )
    worker = start_worker(MAX_CONCURRENCY=3, SHUTDOWN_GRACE=300)
    queue.wait_until(lambda: all(job.chunks for job in running))
    children = worker.descendants()
    worker.popen.terminate()
    worker.wait_for("Shutting down with 3 jobs")
    worker.popen.terminate()  # A second one changes nothing.
    gate.touch()
    assert worker.wait() == 0
    assert [job.output for job in running] == [["a", "b"]] * 3
    assert queued.status == "IN_QUEUE"
    assert len(queue.calls("take")) == 1
    assert not survivors(children)


@pytest.mark.parametrize(("grace", "status"), [(300, "COMPLETED"), (0, "FAILED")])
def test_a_job_that_the_open_poll_brings_after_sigterm_ends(queue, start_worker, grace, status):
    queue.poll_seconds = 600
    worker = start_worker(SHUTDOWN_GRACE=grace)
    queue.wait_until(lambda: queue.open_polls)
    worker.popen.terminate()
    worker.wait_for("Shutting down")
    assert queue.submit(whole("a")).wait().status == status
    assert worker.wait() == 0
    assert len(queue.calls("take")) == 1


def test_an_idle_worker_does_not_wait_out_its_long_poll(queue, start_worker):
    queue.poll_seconds = 600
    worker = start_worker("loop.POLL_LINGER=0.1", SHUTDOWN_GRACE=600)
    queue.wait_until(lambda: queue.open_polls)
    worker.popen.terminate()
    assert worker.wait(60) == 0


@pytest.mark.parametrize("cause", ["the grace ends", "a second ctrl-c"])
def test_jobs_that_cannot_finish_fail_with_a_retryable_error(queue, start_worker, cause):
    stream, unstreamed = queue.submit_all([streamed("a", HANG), whole(HANG)])
    worker = start_worker(SHUTDOWN_GRACE=0.2 if cause == "the grace ends" else 600)
    queue.wait_until(lambda: stream.chunks)
    worker.popen.send_signal(signal.SIGINT)
    if cause == "a second ctrl-c":
        worker.wait_for("Shutting down")
        worker.popen.send_signal(signal.SIGINT)
    assert worker.wait() == 0
    assert stream.error["type"] == unstreamed.error["type"] == "server_error"
    assert stream.chunks == ["a", {"error": stream.error}]


def test_a_silent_queue_cannot_hold_up_a_shutdown(queue, start_worker):
    queue.fault = lambda request: Fault(until=threading.Event()) if request.job_id else None
    job = queue.submit(streamed("a"))
    worker = start_worker("loop._UPLOADS_AT_SHUTDOWN=0.2")
    queue.wait_until(lambda: queue.calls("stream"))
    worker.popen.terminate()
    assert worker.wait(60) == 0
    assert f"job={job.id} outcome=undelivered" in worker.log


@pytest.mark.parametrize("job_loop", ["podllm", "sdk"])
def test_a_broken_engine_fails_its_jobs_and_burns_no_queued_one(
    queue, start_worker, tmp_path, job_loop
):
    gate = tmp_path / "gate"
    stream, unstreamed, queued = queue.submit_all(
        [
            streamed("a", HANG),
            whole(do("wait_for_file", str(gate)), do("break_engine"), HANG),
            whole("b"),
        ]
    )
    worker = start_worker(MAX_CONCURRENCY=2, JOB_LOOP=job_loop)
    queue.wait_until(lambda: stream.chunks)
    gate.touch()
    assert worker.wait() != 0
    assert stream.error["message"] == unstreamed.error["message"] == "The engine died."
    assert stream.chunks == (["a", {"error": stream.error}] if job_loop == "podllm" else ["a"])
    assert queued.status == "IN_QUEUE"


def test_a_broken_engine_closes_the_open_poll_and_spares_a_finished_answer(queue, start_worker):
    release = threading.Event()
    queue.inject("stream", Fault(until=release))
    queue.poll_seconds = 600
    finished = queue.submit(whole("a"))
    worker = start_worker()
    queue.wait_until(lambda: queue.calls("stream"))
    queue.submit(whole(do("break_engine"), HANG)).wait()
    queue.wait_until(lambda: not queue.open_polls)
    queued = queue.submit(whole("b"))
    release.set()
    assert worker.wait() != 0
    assert finished.output == ["a"]
    assert queued.status == "IN_QUEUE"


@pytest.mark.parametrize("bug", [{"breaks_the_handler": True}, whole(do("break_the_stops"))])
def test_a_worker_whose_poll_raises_ends_its_jobs_and_exits(queue, start_worker, bug):
    held = queue.submit(streamed("a", HANG))
    worker = start_worker()
    queue.wait_until(lambda: held.chunks)
    queue.submit(bug)
    assert worker.wait(60) != 0
    assert "A task of the job loop failed" in worker.log
    assert held.chunks == ["a", {"error": held.error}]


def test_a_failed_start_tells_one_job_a_second_and_then_ends(queue, start_worker):
    jobs = queue.submit_all(streamed("a") for _ in range(10))
    worker = start_worker("loop.ANSWER_SECONDS=2.9", SCRIPTED_FAILURE="Set MODEL_NAME.")
    worker.wait()
    answered = [job for job in jobs if job.taken_at]
    assert 2 <= len(answered) <= 3
    for job in answered:
        assert (job.error["type"], job.error["message"]) == ("startup_error", "Set MODEL_NAME.")
        assert job.chunks == [{"error": job.error}]
    assert all(later.taken_at - job.taken_at >= 1 for job, later in pairwise(answered))
    assert queue.most_held == 1


def test_each_job_logs_one_line_without_its_text(queue, start_worker):
    good, bad = queue.submit_all([whole("an answer"), whole(do("refuse", 'No "a prompt".'))])
    worker = start_worker(LOG_LEVEL="DEBUG")
    timings = r"input_tokens=3 output_tokens=7 first_chunk_ms=\S+ total_ms=\d+"
    worker.wait_for(f"job={good.id} outcome=completed {timings}\n")
    worker.wait_for(f"job={bad.id} outcome=failed {timings} error=invalid_request_error")
    worker.wait_for(r"param=prompt status=400 reason='No \.\.\.'\n")
    worker.popen.terminate()
    worker.wait()
    assert worker.log.count("job=") == 2
    assert "an answer" not in worker.log
    assert "a prompt" not in worker.log
