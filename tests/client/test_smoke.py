import asyncio

import pytest

from podllm import StartupError
from podllm.client.target import Target
from podllm.deploy.smoke import run_checks
from tests.client.scripted_endpoint import failed, running, scripted
from tests.support.process import Process
from tests.support.servers import FAKE, serve

CHECKS = ["native", "streaming", "OpenAI", "OpenAI streaming", "cancel", "bad job"]


def smoke(endpoint, **variables):
    with Process("-m", "podllm.deploy.smoke", endpoint, **variables) as program:
        return program.wait(), program.log


@pytest.mark.engine
def test_podllm_serve_passes_every_check(smol_server):
    code, log = smoke(smol_server.url)
    assert code == 0, log
    assert all(f"ok      {name} (" in log for name in CHECKS)


def test_an_id_and_a_key_come_from_the_environment_and_a_wrong_key_is_named():
    with serve(FAKE, PODLLM_API_KEY="right-key") as server:
        base = {"RUNPOD_ENDPOINT_BASE_URL": f"{server.url}/v2"}
        code, log = smoke("abc", RUNPOD_API_KEY="right-key", **base)
        assert code == 0, log
        code, log = smoke("abc", RUNPOD_API_KEY="wrong-key", **base)
    assert code == 1
    assert "FAILED  native: The key" in log


async def test_every_later_check_can_fail():
    choice = {"prompt_index": 0, "text": "a", "finish_reason": "length"}
    chunk = {"seq": 0, "choices": [choice], "usage": {"input": 4, "output": 8}}
    # It answers everything alike, streams nothing, ignores cancels and has no OpenAI routes.
    async with scripted(lambda _: {"status": "COMPLETED", "output": [chunk]}) as endpoint:
        code, log = await asyncio.to_thread(smoke, endpoint.url)
    assert code == 1
    assert "ok      native" in log
    assert all(f"FAILED  {name}:" in log for name in CHECKS[1:])
    assert "JOB_LOOP=sdk" in log


async def test_a_failed_start_is_shown(capsys):
    async with scripted(lambda _: failed(StartupError("The model is gated."))) as endpoint:
        assert not await run_checks(Target(endpoint.url), cold_start=60)
    assert capsys.readouterr().out == "FAILED  native: The model is gated.\n"


async def test_a_job_that_hangs_is_given_up_and_cancelled(capsys):
    async with scripted(running) as endpoint:
        assert not await run_checks(Target(endpoint.url), cold_start=1)
    assert "no answer within 1 s" in capsys.readouterr().out
    assert endpoint.cancelled == ["job-0"]
