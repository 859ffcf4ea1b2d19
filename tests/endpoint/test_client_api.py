import asyncio
import json
import math

import pytest

from podllm.endpoint.control import Command
from podllm.errors import InvalidRequest, ServerError, StartupError

JOB = {"input": {"prompt": "Hi"}}


@pytest.mark.parametrize("prefix", ["", "/v2/any-endpoint"])
async def test_a_job_goes_from_the_queue_to_its_result(rig, prefix):
    receipt = await rig.post(f"{prefix}/run", JOB)
    status = f"{prefix}/status/{receipt['id']}"
    assert receipt == await rig.get(status) == {"id": receipt["id"], "status": "IN_QUEUE"}

    job = await rig.worker.take()
    assert (job["id"], job["input"]) == (receipt["id"], JOB["input"])
    assert (await rig.get(status))["status"] == "IN_PROGRESS"

    await rig.worker.finish(job, [{"text": "é"}])
    report = await rig.get(status)
    assert type(report.pop("delayTime")) is type(report.pop("executionTime")) is int
    assert report == {"id": job["id"], "status": "COMPLETED", "output": [{"text": "é"}]}


async def test_runsync_returns_the_finished_job(rig):
    call = asyncio.create_task(rig.post("/runsync", JOB))
    await rig.worker.finish(await rig.worker.take(), ["done"])
    assert (await call)["output"] == ["done"]


async def test_runsync_returns_the_id_when_its_wait_runs_out(rig):
    receipt = await rig.post("/runsync?wait=1000", JOB)
    assert receipt["status"] == "IN_QUEUE"
    await rig.worker.finish(await rig.worker.take(), ["late"])
    assert (await rig.ended(receipt["id"]))["output"] == ["late"]


@pytest.mark.parametrize("wait", ["999", "300001", "soon", "-1000", "", "9" * 5000])
async def test_a_wait_out_of_range_is_refused_before_the_job_is_queued(rig, wait):
    refusal = await rig.post(f"/runsync?wait={wait}", JOB, status=400)
    assert refusal["error"]["param"] == "wait"
    assert (await rig.get("/health"))["jobs"]["inQueue"] == 0


async def test_a_runsync_caller_who_leaves_frees_the_worker(rig):
    call = asyncio.create_task(rig.post("/runsync", JOB))
    job = await rig.worker.take()
    call.cancel()
    assert await rig.worker.jobs_to_stop() == [job["id"]]


async def test_a_failed_job_has_its_error_and_no_output(rig):
    job, error = await rig.start_job(), InvalidRequest("No.", "prompt")
    await rig.worker.fail(job, error)
    report = await rig.ended(job["id"])
    assert (report["status"], report["error"]) == ("FAILED", error.text())
    assert "output" not in report


async def test_each_chunk_is_handed_out_once(rig):
    job = await rig.start_job()
    path = f"/stream/{job['id']}"
    poll = asyncio.create_task(rig.get(path))
    await rig.worker.send(job, {"seq": 0})
    assert await poll == {"status": "IN_PROGRESS", "stream": [{"output": {"seq": 0}}]}

    await rig.worker.send(job, "a", "b")
    await rig.worker.finish(job, [])
    assert (await rig.get(path))["stream"] == [{"output": "a"}, {"output": "b"}]
    assert await rig.get(path) == {"status": "COMPLETED", "stream": []}


async def test_the_worker_gets_jobs_in_order_and_no_more_than_it_asks_for(rig):
    ids = [await rig.submit() for _ in range(5)]
    assert [job["id"] for job in await rig.worker.take_batch(3)] == ids[:3]
    assert [job["id"] for job in await rig.worker.take_batch(3)] == ids[3:]


async def test_open_polls_never_share_a_job(rig):
    polls = [asyncio.create_task(rig.worker.take()) for _ in range(4)]
    ids = [await rig.submit() for _ in polls]
    assert sorted(job["id"] for job in await asyncio.gather(*polls)) == sorted(ids)


async def test_a_cancelled_waiting_job_never_reaches_the_worker(rig):
    first, second = await rig.submit(), await rig.submit()
    assert await rig.post(f"/cancel/{first}") == {"id": first, "status": "CANCELLED"}
    assert (await rig.worker.take())["id"] == second


async def test_a_cancelled_running_job_is_stopped_and_stays_cancelled(rig):
    job = await rig.start_job()
    await rig.post(f"/cancel/{job['id']}")
    assert await rig.worker.jobs_to_stop() == [job["id"]]

    await rig.worker.send(job, "The worker missed the stop.")
    assert await rig.worker.jobs_to_stop() == [job["id"]]
    await rig.worker.finish(job, ["too late"])
    assert await rig.get(f"/stream/{job['id']}") == {"status": "CANCELLED", "stream": []}


async def test_cancelling_a_finished_job_keeps_its_result(rig):
    job = await rig.start_job()
    await rig.worker.finish(job, ["kept"])
    assert (await rig.post(f"/cancel/{job['id']}"))["status"] == "COMPLETED"
    assert (await rig.ended(job["id"]))["output"] == ["kept"]


async def test_a_retry_runs_the_same_input_afresh_under_the_same_id(rig):
    job = await rig.start_job()
    await rig.worker.send(job, "stale")
    await rig.worker.fail(job, ServerError("Oops."))
    assert await rig.post(f"/retry/{job['id']}") == {"id": job["id"], "status": "IN_QUEUE"}

    assert await rig.worker.take() == job
    await rig.worker.finish(job, ["second try"])
    report = await rig.ended(job["id"])
    assert report["output"] == ["second try"]
    assert "error" not in report
    assert (await rig.get(f"/stream/{job['id']}"))["stream"] == []
    assert (await rig.get("/health"))["jobs"]["retried"] == 1


async def test_only_a_failed_job_can_be_retried(rig):
    job = await rig.start_job()
    refusal = await rig.post(f"/retry/{job['id']}", status=400)
    assert "IN_PROGRESS" in refusal["error"]["message"]


async def test_a_purge_removes_waiting_jobs_and_spares_running_ones(rig):
    running = await rig.start_job()
    waiting = [await rig.submit(), await rig.submit()]
    assert await rig.post("/purge-queue") == {"removed": 2, "status": "completed"}
    assert [(await rig.ended(job_id))["status"] for job_id in waiting] == ["CANCELLED"] * 2
    await rig.worker.finish(running, [])
    assert (await rig.ended(running["id"]))["status"] == "COMPLETED"


async def test_health_and_metrics_count_jobs_by_state(rig):
    await rig.worker.finish(await rig.start_job(), [])
    await rig.worker.fail(await rig.start_job(), ServerError("Oops."))
    await rig.post(f"/cancel/{await rig.submit()}")
    await rig.start_job()
    await rig.submit()
    await rig.submit()
    assert await rig.get("/health") == {
        "jobs": {"completed": 1, "failed": 1, "inProgress": 1, "inQueue": 2, "retried": 0},
        "workers": {"idle": 0, "running": 1},
    }
    async with rig.http.get("/metrics") as response:
        lines = (await response.text()).splitlines()
    assert [line for line in lines if not line.startswith("#")] == [
        'podllm_jobs_total{outcome="completed"} 1.0',
        'podllm_jobs_total{outcome="failed"} 1.0',
        'podllm_jobs_total{outcome="cancelled"} 1.0',
        'podllm_jobs_total{outcome="timed_out"} 0.0',
        "podllm_queue_depth 2.0",
        "podllm_jobs_in_progress 1.0",
    ]


async def test_after_a_failed_start_waiting_and_later_jobs_get_the_cause(rig):
    error = StartupError("MODEL_NAME is not set.")
    waiting = await rig.submit()
    rig.say(Command.FAILED, error.text())
    assert (await rig.ended(waiting))["error"] == error.text()
    assert (await rig.post("/runsync", JOB))["error"] == error.text()
    assert await rig.post("/v1/completions", {}, status=503) == error.body()


@pytest.mark.parametrize(
    ("body", "named"),
    [
        (b"", "not valid JSON"),
        (b'{"input": ', "not valid JSON"),
        (b'{"input": "\xff"}', "not valid JSON"),
        (b"[1]", "JSON object"),
        (b'{"prompt": "Hi"}', "no input"),
        (b'{"input": {}, "stream": true}', "stream is not known"),
        (b'{"input": {}, "\\ud800": true}', "is not known"),
        (b'{"input": {}, "policy": {"timeout": 5}}', "executionTimeout"),
        (b'{"input": {}, "policy": {"ttl": 0}}', "policy.ttl"),
        (b'{"input": {}, "policy": {"ttl": true}}', "policy.ttl"),
        (b'{"input": {}, "policy": {"ttl": NaN}}', "policy.ttl"),
        (b'{"input": {}, "policy": 5}', "policy"),
        (b'{"input": {}, "webhook": "ftp://127.0.0.1/"}', "webhook"),
        pytest.param(b'{"input": ' + b"[" * 10**5 + b"]" * 10**5 + b"}", "too deep", id="deep"),
    ],
)
async def test_a_bad_body_is_refused_with_the_cause(rig, body, named):
    error = (await rig.post("/run", data=body, status=400))["error"]
    assert named in error["message"]
    assert error["type"] == "invalid_request_error"


async def test_values_outside_strict_json_reach_the_handler_to_be_judged(rig):
    await rig.post("/run", data=json.dumps({"input": {"prompt": "\ud800", "top_p": math.inf}}))
    assert (await rig.worker.take())["input"] == {"prompt": "\ud800", "top_p": math.inf}


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [
        ("GET", "/status/none", 404),
        ("GET", "/stream/none", 404),
        ("POST", "/cancel/none", 404),
        ("POST", "/retry/none", 404),
        ("GET", "/job-take/w", 404),
        ("GET", "/run", 405),
        ("GET", "/v1/chat/completions", 405),
    ],
)
async def test_what_is_not_there_gets_an_error_object(rig, method, path, status):
    assert (await rig.call(method, path, status=status))["error"]["code"] == status
