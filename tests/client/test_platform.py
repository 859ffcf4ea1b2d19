"""RunPod's rate limits, its edge and its load balancer."""

import asyncio
import json
import re
import signal
from functools import partial

import pytest
from aiohttp import web

from podllm import ServerError
from podllm.client import Connection, cancels, rate_limits
from podllm.client.results import no_usage
from podllm.client.target import Target, find_target
from podllm.client.transport import Transport
from podllm.deploy.smoke import run_checks
from tests.client.scripted_endpoint import echo, running, scripted
from tests.support.process import Process
from tests.support.runpod_api import KEY, RunPod

pytestmark = pytest.mark.usefixtures("no_retry_pauses")
JOB = {"prompt": "hi"}


@pytest.fixture
def short_window(monkeypatch):
    monkeypatch.setattr(rate_limits, "WINDOW", 0.5)


@pytest.fixture
def old_jobs(monkeypatch):
    monkeypatch.setattr("podllm.client.job.LONG_POLL_AFTER", 0)
    monkeypatch.setattr("podllm.client.job._HOLD_MS", 50)


async def open_jobs(endpoint, count):
    before = len(endpoint.jobs)
    calls = asyncio.gather(*(endpoint.connection.run(JOB) for _ in range(count)))
    await endpoint.until(lambda: len(endpoint.jobs) == before + count)
    return calls


async def interrupt(calls):
    calls.cancel()
    with pytest.raises(asyncio.CancelledError):
        await calls


def listed_in(log):
    return [name for names in re.findall(r"for id in (.*?);", log) for name in names.split()]


@pytest.mark.usefixtures("short_window")
async def test_every_job_of_a_large_batch_is_cancelled_within_the_limits(caplog):
    async with scripted(running) as endpoint:
        await interrupt(await open_jobs(endpoint, 512))
    assert sorted(endpoint.cancelled) == sorted(endpoint.jobs)
    assert endpoint.over_limit.keys() <= {"cancel"}  # A busy machine can bunch these up.
    assert endpoint.over_limit["cancel"] < 100
    assert "still to be cancelled" in caplog.text
    assert listed_in(caplog.text) == []


async def test_cancels_go_on_for_as_long_as_some_get_through(monkeypatch, caplog):
    monkeypatch.setattr(cancels, "PATIENCE", 0.8)
    under_way = cancels.Cancels(Target("http://127.0.0.1"))
    for number in range(12):
        job = cancels.JobAddress(f"job-{number}")
        under_way.start(job, partial(asyncio.sleep, number / 10 if number < 11 else 600), False)
    await under_way.finish()
    assert listed_in(caplog.text) == ["job-11"]


@pytest.mark.usefixtures("short_window")
async def test_calls_to_a_route_are_spread_over_its_window():
    pacer, starts, now = rate_limits.Pacer(), [], asyncio.get_running_loop().time

    async def call():
        async with pacer.turn("status", lambda: False):
            starts.append(now())

    await asyncio.gather(*(call() for _ in range(2200)))
    assert min(last - first for first, last in zip(starts, starts[2000:], strict=False)) > 0.5


@pytest.mark.usefixtures("short_window")
async def test_jobs_that_were_not_yet_sent_at_an_interruption_never_are():
    async with scripted(running) as endpoint:
        endpoint.may_answer_run.clear()
        calls = asyncio.gather(*(endpoint.connection.run(JOB) for _ in range(500)))
        await endpoint.until(lambda: endpoint.jobs)
        asyncio.get_running_loop().call_soon(endpoint.may_answer_run.set)
        await interrupt(calls)
    assert sorted(endpoint.cancelled) == sorted(endpoint.jobs)
    assert len(endpoint.jobs) <= 200


@pytest.mark.parametrize("workers", [None, ["w1", "w2"]], ids=["queue", "load balancer"])
async def test_jobs_that_cannot_be_cancelled_are_listed_with_commands_that_work(
    caplog, monkeypatch, workers
):
    monkeypatch.setattr(cancels, "PATIENCE", 0.3)
    async with scripted(running) as endpoint:
        endpoint.workers, endpoint.faults["cancel"] = workers, [503] * 1000
        calls = await open_jobs(endpoint, 4)
        await endpoint.until(lambda: sum("polls" in job for job in endpoint.jobs.values()) == 4)
        await interrupt(calls)
        await endpoint.connection.close()
        (message,) = caplog.messages
        endpoint.faults.clear()
        script = "PODLLM_API_KEY=key\n" + message.split("\n", 1)[1]
        assert await (await asyncio.create_subprocess_exec("sh", "-c", script)).wait() == 0
    assert sorted(endpoint.cancelled) == sorted(listed_in(message)) == sorted(endpoint.jobs)
    assert endpoint.keys == {"Bearer key"}


async def test_a_second_ctrl_c_on_a_batch_lists_the_jobs_that_are_left(tmp_path):
    def fate(job_input):
        models = {"status": "COMPLETED", "output": [{"data": [{"id": "m"}]}]}
        return running(job_input) if "prompt" in job_input else models

    (tmp_path / "rows.jsonl").write_text(f"{json.dumps(JOB)}\n" * 200)
    async with scripted(fate) as endpoint:
        flags = "--output", "out.jsonl", "--batch-size", 1, "--endpoint", endpoint.url
        with Process("-m", "podllm", "batch", "rows.jsonl", *flags, cwd=tmp_path) as batch:
            await endpoint.until(
                lambda: sum("polls" in job for job in endpoint.jobs.values()) > 200
            )
            batch.popen.send_signal(signal.SIGINT)
            await asyncio.to_thread(batch.wait_for, "still to be cancelled")
            batch.popen.send_signal(signal.SIGINT)
            assert await asyncio.to_thread(batch.wait) == 130
    assert listed_in(batch.log)
    assert {*endpoint.cancelled, *listed_in(batch.log)} == set(endpoint.jobs) - {"job-0"}
    assert "Traceback" not in batch.log


async def test_a_short_job_is_not_held_up_by_a_long_poll():
    async with scripted() as endpoint:
        assert await endpoint.connection.run(JOB) == echo(JOB)["output"]
    assert endpoint.calls == {"run": 1, "status": 1}


@pytest.mark.usefixtures("old_jobs")
async def test_an_old_job_is_awaited_with_long_polls():
    async with scripted(running) as endpoint:
        calls = await open_jobs(endpoint, 1)
        await endpoint.until(lambda: "polls" in endpoint.jobs["job-0"])
        endpoint.jobs["job-0"] = echo(JOB)
        assert await calls == [echo(JOB)["output"]]
    assert endpoint.calls.keys() == {"run", "status-sync"}


@pytest.mark.parametrize(
    ("fault", "asked"), [(404, 1), (403, 1), (web.Response(text="{}"), 1), (500, 2), (429, 2)]
)
@pytest.mark.usefixtures("old_jobs")
async def test_status_decides_where_status_sync_fails(fault, asked):
    async with scripted() as endpoint:
        endpoint.faults["status-sync"] = [fault]
        for _ in range(2):
            assert await endpoint.connection.run(JOB) == echo(JOB)["output"]
    assert endpoint.calls == {"run": 2, "status": 1 if asked == 2 else 2, "status-sync": asked}


async def test_podllms_own_endpoint_is_not_paced(fake_server):
    transport = Transport(Target(fake_server.url))
    await transport.call("GET", "/health")
    await transport.close()
    assert not transport.is_paced


async def test_a_jobs_calls_all_reach_its_worker_behind_a_load_balancer():
    def fate(job_input):
        answer = echo(job_input)
        return {**answer, "chunks": answer["output"]} if job_input["prompt"] else running(job_input)

    async with scripted(fate) as endpoint:
        endpoint.workers, connection = ["w1", "w2", "w3"], endpoint.connection
        assert await connection.run(JOB) == echo(JOB)["output"]
        assert [piece async for piece in connection.stream(JOB, no_usage())] == ["HI"]
        call = asyncio.create_task(connection.run({"prompt": ""}))
        await endpoint.until(lambda: len(endpoint.jobs) == 3)
        await interrupt(call)
    assert (len(endpoint.jobs), endpoint.cancelled) == (3, ["job-2"])


async def test_a_job_whose_worker_is_gone_goes_to_another():
    def fate(job_input):
        if endpoint.jobs:
            return echo(job_input)
        endpoint.workers = ["w2"]
        return running(job_input)

    async with scripted(fate) as endpoint:
        endpoint.workers = ["w1"]
        assert await endpoint.connection.run(JOB) == echo(JOB)["output"]
    assert endpoint.worker_of == {"job-0": "w1", "job-1": "w2"}


async def test_a_cold_load_balancer_is_woken_by_a_call_that_starts_no_job():
    assert find_target("https://abc.api.runpod.ai", "key", {}).is_load_balancer
    async with scripted() as endpoint:
        endpoint.faults["ping"] = [524, web.Response(status=400, text="no workers available")]
        async with Connection(Target(endpoint.url, is_load_balancer=True)) as connection:
            assert await connection.run(JOB) == echo(JOB)["output"]
    assert list(endpoint.calls.items())[:2] == [("ping", 3), ("run", 1)]


@pytest.mark.parametrize("fault", [524, 504, None])
async def test_a_synchronous_call_that_is_cut_is_not_paid_for_twice(fault):
    async with scripted() as endpoint:
        endpoint.faults["runsync"] = [429, fault, fault]
        transport = Transport(Target(endpoint.url))
        with pytest.raises(ServerError, match="may still run"):
            await transport.call("POST", "/runsync", b"{}")
        await transport.close()
    assert endpoint.calls == {"runsync": 2}


async def test_smoke_makes_each_openai_call_once_and_only_to_a_worker_that_is_up():
    choice = {"prompt_index": 0, "text": "a", "finish_reason": "length"}
    chunk = {"seq": 0, "choices": [choice], "usage": {"input": 4, "output": 8}}
    done, gone_cold = {"status": "COMPLETED", "output": [chunk]}, {"status": "TIMED_OUT"}
    async with scripted(lambda _: gone_cold if endpoint.calls["openai"] else done) as endpoint:
        endpoint.faults["openai"] = [524] * 3
        assert not await run_checks(Target(endpoint.url), cold_start=60)
    assert endpoint.calls["openai"] == 1


def test_a_cold_load_balancers_silence_is_not_taken_for_an_outage(monkeypatch):
    monkeypatch.setattr("podllm.client.transport.READ_TIMEOUT", 0.01)
    monkeypatch.setattr("podllm.client.transport.FIRST_CONTACT_PATIENCE", 0)

    async def run_one(target):
        async with Connection(target) as connection:
            return await connection.run(JOB | {"max_tokens": 1})

    with RunPod() as runpod:
        scaling = {"type": "REQUEST_COUNT", "requestCount": 1}
        endpoint = runpod.add("a", type="LOAD_BALANCER", scaling=scaling, env={"LOAD_BALANCER": 1})
        target = Target(endpoint.config["requestUrls"]["base"], KEY, is_load_balancer=True)
        (chunk,) = asyncio.run(run_one(target))
    assert chunk["choices"][0]["text"] == " 0"
    assert endpoint.calls[:2] == ["ping", "run"]
