"""One endpoint behind the gateway."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any, Self

import msgspec

from podllm.client import lookup
from podllm.client.job import Job, JobFailed
from podllm.client.results import reading_body
from podllm.client.target import Target
from podllm.client.transport import Transport
from podllm.jobs import routes


class Upstream:
    def __init__(self, name: str, target: Target, models: list[str]) -> None:
        self.name = name
        self.models = models
        """The names that it serves. Empty while only a worker could tell."""
        self._transport = Transport(target, relaying=True)
        self._asking = asyncio.Lock()
        self.close = self._transport.close

    @classmethod
    async def locate(cls, given: str, environ: Mapping[str, str]) -> Self:
        """Find an endpoint by its name, id or URL, without waking it."""
        target, record = await lookup.locate(given, environ)
        if record is None:
            return cls(given, target, [])
        return cls(record["name"], target, lookup.served_names(record))

    async def list_models(self) -> list[str]:
        """Return `models`, which a worker is asked for if they are not known yet."""
        async with self._asking:
            if not self.models:
                async with self.open({"openai_route": routes.MODELS}) as job:
                    with reading_body(await job.result()) as body:
                        self.models = [str(entry["id"]) for entry in body["data"]]
        return self.models

    @asynccontextmanager
    async def open(self, job_input: Mapping[str, Any]) -> AsyncIterator[Job]:
        """Submit one job, which is cancelled if the block is left before it has ended."""
        await self._transport.wake()  # Here, a caller who leaves has no submission to wait for.
        try:
            async with Job(self._transport, msgspec.json.encode({"input": job_input})) as job:
                yield job
        except JobFailed as failure:
            raise failure.error from None
