"""A job that is cancelled or times out stops, frees its slot, and leaves the others alone."""

import threading

import pytest

from tests.support.queue import Fault
from tests.worker.scripts import HANG, do, streamed, whole


@pytest.mark.parametrize("job_loop", ["podllm", "sdk"])
@pytest.mark.parametrize("moment", ["streaming", "unstreamed", "uploading"])
def test_a_stopped_job_frees_its_slot_and_the_others_go_on(
    queue, start_worker, tmp_path, moment, job_loop
):
    gate = tmp_path / "gate"
    stopped, other, waiting = queue.submit_all(
        [
            whole(HANG) if moment == "unstreamed" else streamed("a", HANG),
            whole(do("wait_for_file", str(gate)), "b"),
            whole("c"),
        ]
    )
    if moment == "uploading":
        queue.inject("stream", Fault(until=threading.Event()))
    worker = start_worker(MAX_CONCURRENCY=2, JOB_LOOP=job_loop)
    worker.wait_for(f"Began {stopped.id}")
    queue.wait_until(lambda: moment == "unstreamed" or queue.calls("stream"))

    queue.cancel(stopped)
    worker.wait_for(f"Closed {stopped.id}")
    worker.wait_for(f"job={stopped.id} outcome=stopped")
    assert waiting.wait().output == ["c"]
    gate.touch()
    assert other.wait().output == ["b"]
    assert not stopped.result_uploads


def test_a_stop_ends_the_retries_of_a_result(queue, start_worker):
    stopped, waiting = queue.submit_all([whole("a"), whole("b")])
    queue.inject("done", Fault(status=429, headers={"Retry-After": "60"}))
    start_worker(MAX_CONCURRENCY=1).wait_for("An upload for")
    queue.cancel(stopped)
    assert waiting.wait(50).output == ["b"]


def test_a_stop_that_overtakes_its_job_still_stops_it(queue, start_worker):
    release = threading.Event()
    queue.inject("take", Fault(accepted=True, until=release))
    queue.poll_seconds = 600
    job = queue.submit(whole(HANG))
    worker = start_worker()
    queue.wait_until(lambda: job.taken_at)
    queue.cancel(job)
    queue.wait_until(lambda: len(queue.calls("stop")) == 2)
    release.set()
    worker.wait_for(f"job={job.id} outcome=stopped")
    assert "Began" not in worker.log


def test_a_late_stop_does_not_end_a_retry_under_the_same_id(queue, start_worker):
    release = threading.Event()
    queue.inject("stop", Fault(status=200, body=b'{"jobsToStop": ["again"]}', until=release))
    queue.submit(whole(do("crash")), "again")
    start_worker().wait_for("job=again outcome=failed")
    release.set()
    queue.wait_until(lambda: len(queue.calls("stop")) > 1)
    assert queue.submit(whole("a"), "again").wait().output == ["a"]


def test_stops_are_heard_again_after_rubbish(queue, start_worker):
    bodies = [b"<html>", b'["a"]', b'{"jobsToStop": 5}']
    queue.inject("stop", Fault(status=500), *(Fault(status=200, body=body) for body in bodies))
    job = queue.submit(whole(HANG))
    worker = start_worker()
    worker.wait_for("Began")
    queue.cancel(job)
    worker.wait_for(f"Closed {job.id}")
