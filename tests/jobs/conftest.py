from contextlib import aclosing

import pytest

from podllm import InvalidRequest
from podllm.config import Settings
from podllm.jobs.handler import JobService
from tests.support.fake_engine import FakeEngine


class Worker:
    """The handler on a fake engine."""

    def __init__(self, wrap=None, **settings):
        self.engine = FakeEngine()
        self.service = JobService(self.engine, Settings(**settings), wrap)

    def reply(self, job_input):
        return self.service.reply({"id": "job", "input": job_input})

    async def run(self, job_input):
        async with aclosing(self.reply(job_input).chunks) as chunks:
            return [chunk async for chunk in chunks]

    async def refusal(self, job_input):
        with pytest.raises(InvalidRequest) as caught:
            await self.run(job_input)
        return caught.value


@pytest.fixture(scope="session")
def make_worker():
    return Worker


@pytest.fixture
def worker():
    return Worker()
