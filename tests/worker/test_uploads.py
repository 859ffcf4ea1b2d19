"""Whatever the queue does to an upload, the job ends with its result or a reason."""

import threading
from itertools import groupby

import pytest

from podllm.jobs.service import MAX_CHUNK_BYTES
from podllm.worker import RunPodQueue, protocol
from tests.support.ports import reserved_port
from tests.support.queue import Fault
from tests.worker.scripts import HANG, do, numbered, result_only, streamed, whole

PASSING_FAULTS = [
    *(Fault(status=status) for status in (408, 429, 500, 502, 503, 504)),
    Fault(reset=True),
    Fault(status=503, headers={"Retry-After": "soon"}),
    Fault(status=504, delay=600),  # Silence.
]


def test_every_result_and_chunk_arrives_in_order_through_passing_faults(queue, start_worker):
    chunks = numbered("a", "b", "c")
    jobs = queue.submit_all(streamed(*chunks) for _ in PASSING_FAULTS)
    faults = {job.id: fault for job, fault in zip(jobs, PASSING_FAULTS, strict=True)}
    failed_once = set()

    def fail_each_upload_once(request):
        if request.job_id and (request.job_id, request.body) not in failed_once:
            failed_once.add((request.job_id, request.body))
            return faults[request.job_id]
        return None

    queue.fault = fail_each_upload_once
    start_worker("protocol.FIRST_SILENCE=0.5")
    for job in jobs:
        assert job.wait().output == chunks
        assert [chunk for chunk, _ in groupby(job.chunks)] == chunks
    assert len(failed_once) == 4 * len(jobs)


def fail_second_chunks(queue, faults):
    """Give each job's fault, by its id, to the first upload of its chunk "b"."""
    queue.fault = lambda request: (
        faults.pop(request.job_id, None) if b'b"' in request.body else None
    )


def test_a_numbered_chunk_whose_reply_was_lost_repeats_in_place(queue, start_worker):
    streams = [numbered("a", "b", "c"), ["id: 0\na", "id: 1\nb", "id: 2\nc"]]
    jobs = queue.submit_all(streamed(*chunks) for chunks in streams)
    fail_second_chunks(queue, {job.id: Fault(reset=True, accepted=True) for job in jobs})
    start_worker()
    for job, (a, b, c) in zip(jobs, streams, strict=True):
        assert job.wait().output == [a, b, c]
        assert job.chunks == [a, b, b, c]


def test_another_chunk_is_sent_again_only_if_it_was_surely_not_stored(queue, start_worker):
    refusals = [Fault(status) for status in (408, 429, 503, 521)]
    doubts = [
        Fault(accepted=stored, **loss)
        for stored in (False, True)
        for loss in (
            {"reset": True},
            {"delay": 600},
            *({"status": n} for n in (500, 502, 504, 524)),
        )
    ]
    faults = {queue.submit(streamed("a", "b", "c")).id: one for one in refusals + doubts}
    unstreamed = queue.submit(whole("b"))
    fail_second_chunks(queue, faults | {unstreamed.id: Fault(reset=True, accepted=True)})
    worker = start_worker("protocol.FIRST_SILENCE=0.5")
    for job_id, fault in faults.items():
        job = queue.jobs[job_id].wait()
        assert job.output == ["a", "b", "c"]
        *texts, last = job.chunks
        if fault in refusals:
            assert job.chunks == job.output
        else:
            assert texts == (["a", "b"] if fault.accepted else ["a"])
            assert (last["error"]["type"], last["error"]["code"]) == ("server_error", 502)
            worker.wait_for(f"job={job.id} outcome=completed .* stream_error=")
    assert unstreamed.wait().output == ["b"]
    assert unstreamed.chunks.count("b") == 1


def test_a_job_fails_if_its_failed_stream_leaves_the_caller_nothing(queue, start_worker):
    too_large, untold = queue.submit_all([streamed("b", do("text", 2000)), streamed("b", "c")])

    def fault(request):
        if request.kind == "stream" and b"error" not in request.body:
            return Fault(reset=True)
        return Fault(400) if (request.kind, request.job_id) == ("stream", untold.id) else None

    queue.fault = fault
    start_worker(MAX_RESULT_BYTES=1000)
    assert too_large.wait().chunks == [{"error": too_large.error}]
    assert untold.wait().status == too_large.status == "FAILED"


async def test_a_chunk_that_found_no_connection_is_sent_again(monkeypatch):
    monkeypatch.setattr(protocol, "UPLOAD_PATIENCE", 0.01)
    with reserved_port() as port:
        url = f"http://127.0.0.1:{port}/$ID"
        client = protocol.QueueClient(RunPodQueue(url, url, url))
        with pytest.raises(protocol.Undelivered, match="ClientConnectorError, after trying"):
            await client.send_chunk("job", b"{}", may_repeat=False)
        await client.close()


def test_a_retry_waits_as_long_as_the_queue_asks(queue, start_worker):
    queue.inject("done", Fault(status=429, headers={"Retry-After": "1"}))
    job = queue.submit(result_only("a"))
    start_worker()
    assert job.wait().output == ["a"]
    refused, accepted = queue.calls("done")
    assert accepted.at - refused.at >= 1


def test_a_queue_that_is_only_slow_is_heard_in_the_end(queue, start_worker):
    queue.fault = lambda request: Fault(delay=0.5) if request.kind == "done" else None
    job = queue.submit(result_only("a"))
    start_worker("protocol.FIRST_SILENCE=0.2").wait_for(f"job={job.id} outcome=completed")
    assert job.output == ["a"]


def test_a_stalled_upload_holds_up_no_other_job(queue, start_worker):
    release = threading.Event()
    queue.inject("stream", Fault(until=release))
    stalled = queue.submit(streamed("a", "b"))
    start_worker()
    queue.wait_until(lambda: queue.calls("stream"))
    assert queue.submit(streamed("c")).wait().output == ["c"]
    release.set()
    assert stalled.wait().output == ["a", "b"]


@pytest.mark.parametrize("script", [whole, streamed])
def test_a_refused_result_fails_the_job_with_the_reason(queue, start_worker, script):
    queue.inject("done", Fault(status=400))
    job = queue.submit(script("a"))
    start_worker()
    assert job.wait().error["type"] == "server_error"
    assert job.error["message"] == "The queue did not take the result (HTTP 400)."
    assert job.chunks == (["a", {"error": job.error}] if script is streamed else ["a"])


def test_a_refused_chunk_fails_a_stream_rather_than_leave_a_gap(queue, start_worker):
    queue.inject("stream", Fault(), Fault(status=413))
    job = queue.submit(streamed("a", "b", "c", HANG))
    start_worker().wait_for(f"Closed {job.id}")
    assert "HTTP 413" in job.wait().error["message"]
    assert job.chunks == ["a", {"error": job.error}]


def test_a_refused_chunk_does_not_cost_an_unstreamed_result(queue, start_worker):
    queue.inject("stream", Fault(status=400))
    job = queue.submit(whole("a"))
    start_worker()
    assert job.wait().output == ["a"]


def test_a_job_that_can_never_be_delivered_frees_its_slot(queue, start_worker):
    lost, later = queue.submit_all([result_only("a"), result_only("b")])
    queue.fault = lambda request: Fault(status=503) if request.job_id == lost.id else None
    worker = start_worker("protocol.UPLOAD_PATIENCE=0.2", MAX_CONCURRENCY=1)
    assert later.wait().output == ["b"]
    worker.wait_for(f"job={lost.id} outcome=undelivered")


def test_chunks_are_held_to_the_platforms_limit_to_the_byte(queue, start_worker):
    most = MAX_CHUNK_BYTES - len('{"output":""}')
    fitting, too_large, unstreamed = queue.submit_all(
        [streamed(do("text", most)), streamed(do("text", most + 1)), whole(do("text", most + 1))]
    )
    start_worker()
    assert len(fitting.wait().chunk_uploads[0].body) == MAX_CHUNK_BYTES
    assert "without stream" in too_large.wait().error["message"]
    assert too_large.chunks == [{"error": too_large.error}]
    assert unstreamed.wait().output == ["x" * (most + 1)]
    assert unstreamed.chunks == []


def test_results_are_held_to_max_result_bytes_to_the_byte(queue, start_worker):
    most = 1000 - len('{"output":["a",""]}')
    fitting, too_large, stream = queue.submit_all(
        [
            whole("a", do("text", most)),
            whole("a", do("text", most + 1)),
            streamed("a", do("text", most + 1), "z"),
        ]
    )
    start_worker(MAX_RESULT_BYTES=1000)
    assert len(fitting.wait().result_uploads[0].body) == 1000
    assert too_large.wait().error["type"] == "invalid_request_error"
    assert "MAX_RESULT_BYTES" in too_large.error["message"]
    assert too_large.chunks == []
    assert stream.wait().output == [{"streamed_only": True, "usage": {"input": 3, "output": 7}}]
    assert stream.chunks == ["a", "x" * (most + 1), "z"]


@pytest.mark.parametrize("job_loop", ["podllm", "sdk"])
def test_uploads_are_strict_json_and_errors_short_whatever_the_handler_does(
    queue, start_worker, job_loop
):
    odd, no_json, crashed, cancelled, wordy = queue.submit_all(
        [
            streamed(do("odd_values")),
            whole(do("no_json")),
            whole(do("crash", "private detail")),
            whole(do("cancel_itself")),
            whole(do("refuse", "\ud83d" + "long " * 400_000)),
        ]
    )
    worker = start_worker(JOB_LOOP=job_loop)
    assert odd.wait().output == odd.chunks == [{"nan": None, "low": -9999, "half": "a\ufffd"}]
    assert "no JSON form" in no_json.wait().error["message"]
    assert crashed.wait().error["type"] == cancelled.wait().error["type"] == "server_error"
    assert "private detail" not in crashed.error["message"]
    worker.wait_for("RuntimeError: private detail")
    assert wordy.wait().uploaded_bytes < 10_000
    assert wordy.error["param"] == "prompt"
