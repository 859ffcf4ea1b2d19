import os
import threading
import uuid

import pytest

from tests.support.queue import Fault
from tests.support.survivors import survivors
from tests.worker.scripts import HANG, do, whole


def next_ping(queue):
    """The ids in a ping that was begun after this call."""
    seen = len(queue.calls("ping"))
    queue.wait_until(lambda: len(queue.calls("ping")) >= seen + 2)
    return set(filter(None, queue.calls("ping")[-1].query.get("job_id", "").split(",")))


def test_heartbeats_name_exactly_the_jobs_held(queue, start_worker):
    worker = start_worker()
    assert next_ping(queue) == set()

    release = threading.Event()
    queue.inject("done", Fault(until=release))
    running, cancelled, delivering = queue.submit_all([whole(HANG), whole(HANG), whole("a")])
    queue.wait_until(lambda: queue.calls("done"))
    assert next_ping(queue) == {running.id, cancelled.id, delivering.id}

    queue.cancel(cancelled)
    release.set()
    worker.wait_for("outcome=stopped")
    worker.wait_for("outcome=completed")
    assert next_ping(queue) == {running.id}


def test_heartbeats_go_on_while_the_interpreter_is_held(queue, start_worker, tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    job = queue.submit(whole(do("hold_the_interpreter", str(pipe)), "a"))
    start_worker().wait_for("Began")
    assert next_ping(queue) == next_ping(queue) == {job.id}
    assert job.status == "IN_PROGRESS"
    pipe.open("w").close()
    assert job.wait().output == ["a"]


def test_heartbeats_go_on_after_failures(queue, start_worker):
    queue.inject("ping", Fault(status=500), Fault(reset=True), Fault(delay=600))
    job = queue.submit(whole(HANG))
    start_worker()
    queue.wait_until(lambda: len(queue.calls("ping")) > 3 and job.taken_at)
    assert next_ping(queue) == {job.id}


def test_a_full_worker_holds_no_more_jobs_than_a_heartbeat_can_name(queue, start_worker):
    job_ids = [f"sync-{uuid.uuid4()}-u1" for _ in range(450)]  # RunPod's longest.
    jobs = [queue.submit(whole(do("fill_the_engine")), job_id) for job_id in job_ids]
    worker = start_worker(SCRIPTED_BATCH_SIZE=1024)
    worker.wait_for("stops at 300 jobs")
    assert next_ping(queue) == set(job_ids[:300])

    queue.cancel(jobs[0])
    worker.wait_for(f"Began {job_ids[300]}")
    assert next_ping(queue) == set(job_ids[1:301])
    assert queue.most_held == 300
    assert worker.log.count("stops at 300 jobs") == 1


def test_a_dead_heartbeat_is_replaced(queue, start_worker):
    job = queue.submit(whole(HANG))
    worker = start_worker()
    worker.wait_for("Began")
    (heartbeat,) = worker.descendants()
    heartbeat.kill()
    worker.wait_for("The heartbeat ended with code -9, and is started again")
    assert next_ping(queue) == {job.id}


@pytest.mark.parametrize("job_loop", ["podllm", "sdk"])
def test_heartbeats_end_with_a_killed_worker(queue, start_worker, job_loop):
    worker = start_worker(JOB_LOOP=job_loop)
    queue.wait_until(lambda: queue.calls("ping"))
    children = worker.descendants()
    worker.popen.kill()
    assert not survivors(children)
