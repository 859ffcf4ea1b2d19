"""The soak's accounts must be able to fail."""

import json
import random
import signal
from dataclasses import replace

import pytest
from yarl import URL

from benchmarks.costly_jobs import Trial
from benchmarks.soak import __main__ as soak
from benchmarks.soak.audit import audit
from benchmarks.soak.memory import footprint, growth
from benchmarks.soak.orders import Order, make_order
from tests.support.process import Process
from tests.support.queue import Job, Request

CHUNKS = [{"seq": 0, "usage": {"output": 1}}, {"seq": 1, "usage": {"output": 2}}]
ORDER = Order({"prompt": "Once", "stream": True}, tokens=2, cancel_after_s=None)


def upload(**body):
    return Request("stream", "POST", URL(), {}, json.dumps(body).encode(), "job", 0, 0)


def job_with(chunks, *results):
    uploads = [upload(output=chunk) for chunk in chunks]
    return Job("job", ORDER.input, chunk_uploads=uploads, result_uploads=list(results))


def test_a_numbered_repeat_is_excused_only_when_its_reply_was_lost():
    job = job_with([CHUNKS[0], *CHUNKS], upload(output=CHUNKS))
    assert audit(ORDER, job, {id(job.chunk_uploads[0])}) is None
    assert audit(ORDER, job, set()) == "its stream differs from its result"


@pytest.mark.parametrize(
    ("order", "job", "problem"),
    [
        (ORDER, job_with(CHUNKS[::-1], upload(output=CHUNKS)), "differs"),
        (ORDER, job_with(CHUNKS, upload(output=CHUNKS), upload(output=CHUNKS)), "2 times"),
        (ORDER, job_with([], upload(error='{"error": {"message": "Broke"}}')), "Broke"),
        (ORDER, job_with(CHUNKS[:1], upload(output=CHUNKS[:1])), "wrong length"),
        (ORDER, job_with([{"seq": 1}], upload(output=[{"seq": 1}])), "would not show a repeat"),
        (replace(ORDER, tokens=None), job_with(CHUNKS, upload(output=CHUNKS)), "not refused"),
    ],
)
def test_a_wrong_ending_is_noticed(order, job, problem):
    assert problem in audit(order, job, set())


PLAIN = replace(ORDER, input={"openai_input": {"stream": True}, "number_chunks": False})
ERROR = 'data: {"error": {}}'
EVENTS = ["data: a", 'data: {"completion_tokens": 2}']


@pytest.mark.parametrize(
    ("chunks", "in_doubt", "problem"),
    [
        (EVENTS, False, None),
        ([EVENTS[0], ERROR, ERROR], True, None),
        ([EVENTS[0], ERROR], False, "its stream failed for no reason"),
        ([EVENTS[0], *EVENTS], True, "its stream differs from its result"),
        ([EVENTS[0]], True, "its stream differs from its result"),
        ([EVENTS[0], EVENTS[0], ERROR], True, "its failed stream differs from its result"),
    ],
)
def test_a_stream_without_numbers_may_fail_and_never_repeat(chunks, in_doubt, problem):
    job = job_with(chunks, upload(output=EVENTS))
    assert audit(PLAIN, job, {id(job.chunk_uploads[0])}, in_doubt) == problem


@pytest.mark.parametrize(("second", "is_wrong"), [(ERROR, False), (EVENTS[0], True)])
def test_a_repeat_counts_in_a_cancelled_stream_too(second, is_wrong):
    job = replace(job_with([EVENTS[0], second]), input=PLAIN.input, cancelled=True)
    assert bool(audit(PLAIN, job, {id(job.chunk_uploads[0])})) is is_wrong


def test_an_answer_that_breaks_its_constraint_is_noticed():
    chunks = [{"seq": 0, "choices": [{"text": "yes"}]}]
    job = job_with(chunks, upload(output=chunks))
    assert audit(replace(ORDER, pattern="yes|no"), job, set()) is None
    assert "breaks its constraint" in audit(replace(ORDER, pattern="no"), job, set())


def test_growth_is_counted_after_the_warm_up():
    assert growth([1, 5, 10, 10, 11, 12, 14, 14]) == (10, 14)


def test_the_same_seed_gives_the_same_jobs():
    assert make_order(random.Random(1)) == make_order(random.Random(1))


def test_memory_that_the_worker_keeps_shows_in_its_footprint():
    program = (
        "import signal; signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1]); print('lean')\n"
        "signal.sigwait([signal.SIGUSR1]); kept = b'x' * 30_000_000; print('fat'); signal.pause()"
    )
    with Process("-c", program) as worker:
        worker.wait_for("lean")
        before = footprint(worker)["MB in the worker"]
        worker.popen.send_signal(signal.SIGUSR1)
        worker.wait_for("fat")
        assert footprint(worker)["MB in the worker"] - before == pytest.approx(30, abs=3)


@pytest.mark.parametrize(
    ("first", "fails"),
    [
        (Trial("COMPLETED", 0.4), False),
        (Trial("COMPLETED", 5), True),
        (Trial("server_error", 0), True),
    ],
)
def test_a_costly_job_is_judged_by_its_first_try(monkeypatch, first, fails):
    trials = iter([first, Trial("COMPLETED", 0.1)])
    monkeypatch.setattr(soak, "make_jobs", lambda *_: [("cold", b"{}")])
    monkeypatch.setattr(soak, "try_beside_a_stream", lambda *_: next(trials))
    monkeypatch.setattr(soak, "footprint", lambda _: {"MB in the worker": 0})
    monkeypatch.setattr(soak, "SECONDS_TO_RELEASE_MEMORY", 0)
    assert bool(soak.try_costly_jobs(None, None, seed=0, rounds=1)) is fails
