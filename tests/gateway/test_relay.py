import asyncio

import pytest

from podllm.endpoint.queue.job_queue import JobQueue
from podllm.endpoint.queue.limits import Limits
from podllm.endpoint.queue.record import JobRecord, Status
from podllm.gateway.relay import Relay
from tests.client.test_package import HEAVY, loaded_by


def test_the_gateway_needs_no_engine():
    assert not loaded_by("import podllm.gateway.server") & set(HEAVY)


async def test_a_caller_who_leaves_as_the_call_is_taken_harms_no_other():
    queue = JobQueue(Limits(), on_end=lambda _: None)
    models = b'{"openai_route": "/v1/models"}'
    first, left, later = (JobRecord(name, models, 60, 60, 60) for name in "abc")
    relay = asyncio.create_task(Relay(queue, []).run())
    queue.submit(first)
    await first.changed.wait_until(first.has_ended)
    queue.submit(left)
    await asyncio.sleep(0)
    assert left.status is Status.IN_PROGRESS
    queue.cancel(left)
    await asyncio.sleep(0)
    queue.submit(later)
    await later.changed.wait_until(later.has_ended)
    assert later.status is Status.COMPLETED
    relay.cancel()
    with pytest.raises(asyncio.CancelledError):
        await relay
