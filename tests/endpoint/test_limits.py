import asyncio
import json
import time

import aiohttp
import pytest

from podllm.endpoint.control import Command
from podllm.endpoint.queue.limits import Limits
from podllm.errors import InvalidRequest, ServerError
from podllm.system import freezes
from tests.endpoint.rig import open_rig


def body_of(size):
    frame = '{"input": "%s"}'
    return (frame % ("x" * (size - len(frame) + 2))).encode()


async def in_pieces(body):
    """Sent with no Content-Length."""
    for start in range(0, len(body), 500_000):
        yield body[start : start + 500_000]


@pytest.mark.parametrize(
    ("path", "megabytes", "status"),
    [("/run", 10, 200), ("/runsync", 20, 200), ("/v1/completions", 20, 500)],
)
async def test_a_body_may_be_as_large_as_on_runpod_and_no_larger(rig, path, megabytes, status):
    rig.say(Command.FAILED, ServerError("So that no call waits for a worker.").text())
    await rig.post(path, data=in_pieces(body_of(megabytes * 10**6)), status=status)
    refusal = await rig.post(path, data=in_pieces(body_of(megabytes * 10**6 + 1)), status=413)
    assert f"{megabytes} MB" in refusal["error"]["message"]


async def test_a_declared_size_over_the_limit_is_refused_unread(rig):
    reader, writer = await asyncio.open_connection(*rig.url.removeprefix("http://").split(":"))
    writer.write(b"POST /run HTTP/1.1\r\nHost: localhost\r\nContent-Length: 10000001\r\n\r\n")
    assert b" 413 " in await reader.readline()
    writer.close()


async def test_a_full_queue_says_when_to_try_again():
    async with open_rig(Limits(queued_jobs=2, linger=0)) as rig:
        await rig.submit()
        await rig.submit()
        for path in ("/run", "/runsync", "/v1/completions"):
            async with rig.http.post(path, json={"input": {}}) as response:
                assert (response.status, response.headers["Retry-After"]) == (429, "1")
        await rig.worker.take()
        await rig.submit()


async def test_unread_results_fill_the_memory_bound_and_are_not_dropped_for_room():
    async with open_rig(Limits(held_bytes=100_000, linger=0)) as rig:
        job = await rig.start_job()
        await rig.worker.finish(job, ["x" * 100_000])
        async with rig.http.post("/run", json={"input": {}}) as response:
            assert (response.status, response.headers["Retry-After"]) == (429, "10")
        assert (await rig.ended(job["id"]))["output"] == ["x" * 100_000]


@pytest.mark.parametrize("route", ["status", "stream"])
async def test_results_that_were_read_make_room_oldest_first(route):
    async with open_rig(Limits(held_bytes=700_000, linger=0)) as rig:
        jobs = []
        for number in range(20):
            jobs.append(job := await rig.start_job())
            await rig.worker.send(job, "x" * 100_000)
            await rig.worker.finish(job, ["x" * 100_000])
            for _ in range(2 if number else 0):
                await rig.get(f"/{route}/{job['id']}")
        unread, oldest, *_, newest = jobs
        assert await rig.status_of(f"/status/{oldest['id']}") == 404
        for job in (unread, newest):
            assert (await rig.ended(job["id"]))["output"] == ["x" * 100_000]


async def test_a_freeze_counts_towards_no_timeout_or_expiry(monkeypatch):
    monkeypatch.setattr(freezes, "_SHORTEST_FREEZE", 0.5)
    async with open_rig(Limits(execution_timeout=1, run_retention=1, linger=0)) as rig:
        finished, running = await rig.start_job(), await rig.start_job()
        await rig.worker.finish(finished, ["a"])
        time.sleep(1.1)
        await rig.worker.finish(running, ["a"])
        for job in (finished, running):
            assert (await rig.ended(job["id"]))["output"] == ["a"]


async def test_a_result_expires_and_its_room_returns():
    async with open_rig(Limits(held_bytes=100_000, run_retention=0.05, linger=0)) as rig:
        job = await rig.start_job()
        await rig.worker.send(job, "x" * 100_000)
        await rig.worker.finish(job, ["x" * 100_000])
        while await rig.status_of(f"/status/{job['id']}") != 404:
            pass
        await rig.submit()


async def test_a_runsync_result_has_its_own_lifetime():
    async with open_rig(Limits(runsync_retention=0.05, linger=0)) as rig:
        kept = await rig.start_job()
        await rig.worker.finish(kept, [])
        call = asyncio.create_task(rig.post("/runsync", {"input": {}}))
        await rig.worker.finish(await rig.worker.take(), [])
        while await rig.status_of(f"/status/{(await call)['id']}") != 404:
            pass
        assert await rig.status_of(f"/status/{kept['id']}") == 200


async def test_the_execution_timeout_counts_from_the_take_and_stops_the_job(rig):
    job_id = await rig.submit(policy={"executionTimeout": 1})
    assert (await rig.get(f"/status/{job_id}?wait=1000"))["status"] == "IN_QUEUE"
    await rig.worker.take()
    assert await rig.worker.jobs_to_stop() == [job_id]
    report = await rig.ended(job_id)
    assert report["status"] == "TIMED_OUT"
    assert json.loads(report["error"])["error"]["param"] == "policy.executionTimeout"


async def test_the_ttl_ends_a_job_that_waits_and_one_that_runs(rig):
    running = await rig.start_job(policy={"ttl": 1500})
    waiting = await rig.submit(policy={"ttl": "1"})
    for job_id in (waiting, running["id"]):
        report = await rig.ended(job_id)
        assert report["status"] == "TIMED_OUT"
        assert json.loads(report["error"])["error"]["param"] == "policy.ttl"
    assert (await rig.get("/health"))["jobs"]["inQueue"] == 0


async def test_late_uploads_of_a_timed_out_try_do_not_reach_its_retry(rig):
    first = await rig.start_job(policy={"executionTimeout": 1500})
    await rig.ended(first["id"])
    await rig.post(f"/retry/{first['id']}")
    second = await rig.worker.take()
    await rig.worker.finish(first, ["stale"])
    await rig.worker.finish(second, ["fresh"])
    assert (await rig.ended(first["id"]))["output"] == ["fresh"]


async def test_a_stop_fails_open_jobs_and_waits_for_results_to_be_fetched():
    async with open_rig(Limits(linger=60)) as rig:
        finished, unfinished = await rig.start_job(), await rig.submit()
        await rig.worker.finish(finished, ["last"])
        rig.stop()
        assert "shutting down" in (await rig.ended(unfinished))["error"]
        assert await rig.status_of("/ping") == 503
        assert (await rig.ended(finished["id"]))["output"] == ["last"]


async def test_failed_jobs_never_fill_the_queue_and_the_newest_can_be_retried():
    async with open_rig(Limits(held_bytes=500_000, retry_bytes=250_000, linger=0)) as rig:
        jobs = []
        for number in range(20):
            jobs.append(await rig.start_job(input=f"{number:100000}"))
            await rig.worker.fail(jobs[-1], InvalidRequest("Too long."))
        assert (await rig.ended(jobs[0]["id"]))["status"] == "FAILED"
        refusal = await rig.post(f"/retry/{jobs[-3]['id']}", status=410)
        assert "Send it again" in refusal["error"]["message"]
        for _ in range(10):
            await rig.post(f"/retry/{jobs[-2]['id']}")
            assert await rig.worker.take() == jobs[-2]
            await rig.worker.fail(jobs[-2], ServerError("Again."))
        await rig.post(f"/retry/{jobs[-1]['id']}")


async def begin_upload(url, sent, declared=9_000_000, kind="application/json"):
    reader, writer = await asyncio.open_connection(*url.removeprefix("http://").split(":"))
    head = f"Host: localhost\r\nContent-Type: {kind}\r\nContent-Length: {declared}"
    writer.write(f"POST /v1/completions HTTP/1.1\r\n{head}\r\n\r\n".encode() + b" " * sent)
    await writer.drain()
    return reader, writer


@pytest.mark.parametrize(
    ("sent", "kind"), [(8_000_000, "application/json"), (0, "multipart/form-data; boundary=b")]
)
async def test_bodies_still_arriving_count_and_keep_no_small_job_out(sent, kind):
    async with open_rig(Limits(held_bytes=20e6, linger=0)) as rig:
        uploads = [await begin_upload(rig.url, sent, kind=kind) for _ in range(2)]
        answers = [asyncio.create_task(reader.readline()) for reader, _ in uploads]
        assert b" 429 " in await next(asyncio.as_completed(answers))
        await rig.submit()
        for _, writer in uploads:
            writer.close()
        await asyncio.gather(*answers)
        status = 429
        while status == 429:
            async with rig.http.post("/run", data=in_pieces(body_of(9_000_000))) as response:
                status = response.status
        assert status == 200


async def test_a_body_that_never_ends_is_given_up():
    async with open_rig(Limits(upload_timeout=0.05, linger=0)) as rig:
        reader, writer = await begin_upload(rig.url, 10)
        assert b" 408 " in await reader.readline()
        writer.close()


async def test_memory_comes_back_after_large_jobs_and_abandoned_uploads(fake_server):
    (child,) = [one for one in fake_server.descendants() if "endpoint" in " ".join(one.cmdline())]
    async with aiohttp.ClientSession(fake_server.url) as http:
        # The first large body that is freed makes glibc keep later ones on its heap.
        async with http.post("/runsync", data=in_pieces(body_of(19_000_000))) as response:
            assert (await response.json())["status"] == "FAILED"
        before = child.memory_info().rss
        uploads = [await begin_upload(fake_server.url, 8_000_000) for _ in range(30)]
        async with asyncio.timeout(40):
            while child.memory_info().rss - before < 120e6:
                await asyncio.sleep(0.01)
        # What is made now lies above the bodies on the heap, and outlives them.
        async with http.post("/run", json={"input": {"prompt": "x" * 100_000, "n": 0}}):
            pass
    for _, writer in uploads:
        writer.close()
    async with asyncio.timeout(40):
        while child.memory_info().rss - before > 60e6:
            await asyncio.sleep(0.01)
