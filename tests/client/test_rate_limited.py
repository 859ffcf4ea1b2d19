"""A worker's wrap refuses jobs with `RateLimited`."""

import time

import pytest

from podllm import RateLimited
from podllm.client.results import no_usage
from tests.client.scripted_endpoint import echo, failed, scripted
from tests.client.test_streaming import completed

ROWS = [{"prompt": "a"}, {"prompt": "b"}]


def refusal(seconds):
    return failed(RateLimited("Slow down.", retry_after=seconds))


async def test_the_job_is_sent_again_whole_once_the_time_has_passed(caplog):
    refusals, times = [refusal(1), refusal(0)], []

    def fate(job_input):
        times.append(time.monotonic())
        return refusals.pop(0) if refusals else echo(job_input)

    async with scripted(fate) as endpoint:
        answers = await endpoint.connection.answer(ROWS)
    assert [answer.choices[0]["text"] for answer in answers] == ["A", "B"]
    assert endpoint.sizes() == [2, 2, 2]
    assert times[1] - times[0] >= 1
    assert caplog.text.count("limits its rate") == 1


async def test_a_stream_waits_too():
    fates = [refusal(0), completed([0, 1, 2, 3])]
    async with scripted(lambda _: fates.pop(0)) as endpoint:
        pieces = [piece async for piece in endpoint.connection.stream(ROWS[0], no_usage())]
    assert pieces == ["a", "b", "c", "d"]


@pytest.mark.parametrize(("seconds", "patience"), [(3600, 1200), (1, 0)])
async def test_a_limit_that_lasts_becomes_the_rows_error(monkeypatch, seconds, patience):
    monkeypatch.setattr("podllm.client.connection.BUSY_PATIENCE", patience)
    async with scripted(lambda _: refusal(seconds)) as endpoint:
        answers = await endpoint.connection.answer(ROWS)
    assert [answer.error.retry_after for answer in answers] == [seconds] * 2
    assert endpoint.sizes() == [2]
