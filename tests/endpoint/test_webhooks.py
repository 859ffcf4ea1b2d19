import asyncio
import itertools

import pytest
from aiohttp import ClientTimeout, web
from aiohttp.test_utils import TestServer as LoopbackServer

from podllm.endpoint.control import Exposure
from podllm.endpoint.queue.limits import Limits
from podllm.endpoint.queue.record import JobRecord
from podllm.endpoint.queue.webhooks import Webhooks
from podllm.errors import InvalidRequest
from podllm.system.safe_fetch import HostRule
from tests.endpoint.rig import open_rig

LOOPBACK = HostRule(allow_loopback=True)


@pytest.fixture
async def receiver():
    """Answers with its `statuses` in turn, and keeps what it got in `calls`."""

    async def receive(request):
        server.calls.put_nowait(await request.json() if request.body_exists else None)
        status = next(server.statuses)
        return web.Response(status=status, headers={"Location": "/moved"})

    async def stay_silent(_request):
        server.is_silent.set()
        await server.may_answer.wait()
        return web.Response()

    app = web.Application()
    app.add_routes([web.post("/silent", stay_silent), web.route("*", "/{path}", receive)])
    async with LoopbackServer(app) as server:
        server.calls, server.statuses = asyncio.Queue(), itertools.repeat(200)
        server.url = str(server.make_url("/secret-path"))
        server.is_silent, server.may_answer = asyncio.Event(), asyncio.Event()
        yield server
        server.may_answer.set()


async def deliver(url, rule=LOOPBACK):
    webhooks = Webhooks(rule, pause=0)
    webhooks.send(JobRecord("job", b"", execution_timeout=1, ttl=1, retention=1, webhook=url))
    await webhooks.finish(60)


async def test_a_result_that_its_webhook_took_makes_room(receiver):
    async with open_rig(Limits(held_bytes=100_000, linger=0)) as rig:
        await rig.worker.finish(await rig.start_job(webhook=receiver.url), ["x" * 100_000])
        status = 429
        while status == 429:
            async with rig.http.post("/run", json={"input": {}}) as response:
                status = response.status
        assert status == 200


async def test_a_webhook_gets_what_status_says_however_the_job_ended(rig, receiver):
    jobs = [await rig.start_job(webhook=receiver.url) for _ in range(3)]
    await rig.worker.finish(jobs[0], ["done"])
    assert await receiver.calls.get() == await rig.ended(jobs[0]["id"])
    await rig.worker.fail(jobs[1], InvalidRequest("No."))
    assert await receiver.calls.get() == await rig.ended(jobs[1]["id"])
    await rig.post(f"/cancel/{jobs[2]['id']}")
    assert (await receiver.calls.get())["status"] == "CANCELLED"


@pytest.mark.parametrize(
    ("statuses", "tries"),
    [([204], 1), ([500, 200], 2), ([404, 503, 500], 3), ([307, 200], 2), ([302, 200, 200], 3)],
)
async def test_a_webhook_is_tried_three_times_at_most(receiver, caplog, statuses, tries):
    receiver.statuses = itertools.chain(statuses, itertools.repeat(200))
    await deliver(receiver.url)
    assert receiver.calls.qsize() == tries
    assert not any("secret-path" in r.message for r in caplog.records if "podllm" in r.name)


async def test_a_silent_receiver_holds_up_no_other(rig, receiver, monkeypatch):
    monkeypatch.setattr("podllm.endpoint.queue.webhooks._TRY_TIMEOUT", ClientTimeout(total=None))
    await rig.post(f"/cancel/{await rig.submit(webhook=str(receiver.make_url('/silent')))}")
    await receiver.is_silent.wait()
    job_id = await rig.submit(webhook=receiver.url)
    await rig.post(f"/cancel/{job_id}")
    assert (await asyncio.wait_for(receiver.calls.get(), 60))["id"] == job_id


async def test_a_stop_tells_the_webhooks_of_open_jobs(receiver):
    async with open_rig(Limits(linger=2)) as rig:
        await rig.submit(webhook=receiver.url)
    assert "shutting down" in receiver.calls.get_nowait()["error"]


async def test_a_server_on_a_network_may_not_call_loopback(receiver):
    async with open_rig(exposure=Exposure.NETWORK) as rig:
        refusal = await rig.post("/run", {"input": {}, "webhook": receiver.url}, status=400)
    assert refusal["error"]["param"] == "webhook"


async def test_a_name_is_checked_again_by_its_address(receiver, caplog):
    await deliver(receiver.url.replace("127.0.0.1", "localhost"), HostRule())
    assert receiver.calls.empty()
    assert "not at a public address" in caplog.text


async def test_a_listed_host_is_called_whatever_its_address(receiver):
    async with open_rig(exposure=Exposure.NETWORK, webhook_hosts=["127.0.0.1"]) as rig:
        job_id = await rig.submit(webhook=receiver.url)
        await rig.post(f"/cancel/{job_id}")
        assert (await receiver.calls.get())["id"] == job_id
