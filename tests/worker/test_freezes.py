"""FlashBoot stops a worker's processes, and later resumes them with the clock moved on."""

import threading

import pytest

from tests.support.queue import Fault
from tests.worker.scripts import HANG, do, result_only, streamed, whole

FREEZE_SECONDS = 2.1


@pytest.mark.parametrize("connections", ["kept", "closed", "silently dropped"])
def test_no_job_is_lost_or_repeated_in_a_freeze(queue, start_worker, connections):
    """The freeze outlasts each timer, but for the polls' where that would end a dead one."""
    queue.poll_seconds, frozen = 600, threading.Event()
    queue.inject("stream", Fault(accepted=True, until=frozen))
    queue.inject("done", Fault(reset=True, until=frozen))
    stream, undelivered, unwanted = queue.submit_all(
        [streamed("a", "b", "c"), result_only("d"), whole(HANG)]
    )
    timers = ["protocol.FIRST_SILENCE=0.6", "protocol.UPLOAD_PATIENCE=2"]
    timers.append(f"protocol.POLL_TIMEOUT={600 if 'silent' in connections else 2}")
    worker = start_worker(*timers)
    queue.wait_until(lambda: stream.chunks and queue.calls("done") and queue.open_polls)
    with worker.frozen(FREEZE_SECONDS):
        frozen.set()
        handed_over = queue.submit(streamed("e"))
        queue.wait_until(lambda: handed_over.taken_at)
        queue.wait_until_replied("stream")
        if connections != "kept":
            queue.drop_connections(silently="silent" in connections)

    assert stream.wait(30).chunks == stream.output == ["a", "b", "c"]
    assert handed_over.wait(30).chunks == handed_over.output == ["e"]
    assert undelivered.wait(30).output == ["d"]
    assert queue.submit(whole("f")).wait(30).output == ["f"]
    queue.cancel(unwanted)
    worker.wait_for(f"job={unwanted.id} outcome=stopped", timeout=30)
    assert all(worker.log.count(f"Began {job_id}") == 1 for job_id in queue.jobs)


def test_an_idle_worker_does_not_wait_on_a_poll_that_died_in_a_freeze(queue, start_worker):
    queue.poll_seconds = 600
    worker = start_worker("protocol.POLL_TIMEOUT=600", MAX_CONCURRENCY=1)
    queue.wait_until(lambda: queue.open_polls)
    with worker.frozen(FREEZE_SECONDS):
        queue.drop_connections(silently=True)
    assert queue.submit(whole("a")).wait(30).output == ["a"]


def test_jobs_of_both_polls_after_a_freeze_share_the_slots(queue, start_worker, tmp_path):
    queue.poll_seconds, gate = 600, tmp_path / "gate"
    worker = start_worker(MAX_CONCURRENCY=1)
    queue.wait_until(lambda: queue.open_polls)
    with worker.frozen(FREEZE_SECONDS):
        pass
    queue.wait_until(lambda: queue.open_polls == 2)
    jobs = queue.submit_all(whole(do("wait_for_file", str(gate)), "a") for _ in range(3))
    queue.wait_until(lambda: any("," in one.query.get("job_id", "") for one in queue.calls("ping")))
    assert worker.log.count("Began") <= 1
    gate.touch()
    assert [job.wait().output for job in jobs] == [["a"]] * 3
