"""Measures an endpoint: its first answer, the smoke checks, then each level of a load."""

import asyncio
import time
from collections.abc import Mapping
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass

from podllm.client import lookup
from podllm.client.job import Job, JobFailed
from podllm.client.management import Api, Json
from podllm.client.packing import encode
from podllm.client.target import Target
from podllm.client.transport import Transport
from podllm.config import Findings
from podllm.deploy import endpoints, worker_logs
from podllm.deploy.describe import dollars
from podllm.deploy.first_answer import ask_first
from podllm.deploy.load import Load, run_level
from podllm.deploy.pools import Catalog, read_catalog
from podllm.deploy.smoke import CHECK_SECONDS, run_checks
from podllm.errors import InvalidRequest, PodllmError, ServerError


@dataclass
class Subject:
    """The endpoint being measured. Only one of the account has workers that can be counted."""

    target: Target
    price: float | None
    account: tuple[Api, Json] | None = None
    catalog: Catalog | None = None
    """Unless the price was given."""

    async def workers(self) -> list[Json] | None:
        with suppress(PodllmError):
            return await endpoints.list_workers(*self.account) if self.account else None
        return None

    async def price_its_workers(self) -> None:
        """Take the price of the pools that the workers are in, which may be below the dearest's."""
        if self.account and self.catalog:
            cards = [worker.get("gpuTypeId", "") for worker in await self.workers() or []]
            self.price = self.catalog.worker_price(self.account[1].get("gpu"), cards)


async def bench(
    name: str, environ: Mapping[str, str], load: Load, price: float | None, wait: float
) -> Json:
    """Measure an endpoint, printing the progress. Return the figures."""
    async with AsyncExitStack() as cleanup:
        subject = await _find(name, environ, price, cleanup)
        print(_announce(subject, load), flush=True)
        before = await subject.workers()
        report: Json = {
            "url": subject.target.url,
            "gpu": subject.account[1].get("gpu") if subject.account else None,
            "prompt_tokens": load.prompt_tokens,
            "output_tokens": load.output_tokens,
            "cold_start": None if before is None else not _count(before, "RUNNING", "IDLE"),
            **await _first_answer(subject, wait),
            "startup_s": await _startup_phases(subject.target),
            "checks_passed": await run_checks(subject.target, CHECK_SECONDS),
            "levels": [],
        }
        for concurrency in load.levels:
            print(f"Measuring {concurrency} at once.", flush=True)
            report["levels"].append(await _measure(subject, load, concurrency))
            if not report["levels"][-1]["answered"]:
                break
        return report | {"price_per_hour": subject.price}


async def _find(
    name: str, environ: Mapping[str, str], price: float | None, cleanup: AsyncExitStack
) -> Subject:
    target, endpoint = await lookup.locate(name, environ)
    if not endpoint:
        return Subject(target, price)
    lookup.hide_secrets_in(endpoint.get("env"))
    api = await cleanup.enter_async_context(Api(environ))
    catalog = await read_catalog(environ, Findings())
    if price:
        return Subject(target, price, (api, endpoint))
    return Subject(target, catalog.worker_price(endpoint.get("gpu")), (api, endpoint), catalog)


def _announce(subject: Subject, load: Load) -> str:
    seconds = load.seconds * len(load.levels)
    text = (
        f"Measuring {subject.target.url}: a first answer, a few short checks, then "
        f"{load.requests} requests of about {load.prompt_tokens} tokens in and "
        f"{load.output_tokens} out, {', '.join(map(str, load.levels))} at once. "
        f"That load stops after {seconds:g} s at most"
    )
    if subject.price is None:
        return f"{text}."
    workers = subject.account[1]["workers"]["max"] if subject.account else 1
    most = dollars(subject.price * workers * seconds / 3600)
    return f"{text}, so it costs {most} at most, besides start-up and idle time."


async def _first_answer(subject: Subject, wait: float) -> Json:
    began = time.monotonic()
    try:
        async with asyncio.timeout(wait):
            question = await ask_first(subject.target)
    except TimeoutError:
        raise ServerError(f"No answer within {wait:g} s. `podllm status` may say why.") from None
    if not question or "max_tokens" not in question.body:
        raise InvalidRequest("Only a model that generates text can be measured.")
    return {"model": question.body["model"], "first_answer_s": round(time.monotonic() - began, 2)}


async def _startup_phases(target: Target) -> Json | None:
    """The seconds of each phase of a worker's start, which only its first native job is told."""
    body = encode({"input": {"prompt": "Hi", "max_tokens": 1}})
    try:
        async with (
            Transport(target) as http,
            asyncio.timeout(CHECK_SECONDS),
            Job(http, body) as job,
        ):
            phases: Json = (await job.result())[-1]["metrics"]["startup_s"]
            return phases
    except (PodllmError, JobFailed, TimeoutError, LookupError, TypeError):
        return None  # The checks come next, and tell what is wrong with native jobs.


async def _measure(subject: Subject, load: Load, concurrency: int) -> Json:
    most_workers = 1

    async def count_workers() -> None:
        nonlocal most_workers
        while True:
            most_workers = max(most_workers, _count(await subject.workers() or [], "RUNNING"))
            await asyncio.sleep(worker_logs.POLL_SECONDS)

    counting = asyncio.create_task(count_workers())
    try:
        level = await run_level(subject.target, load, concurrency)
    finally:
        counting.cancel()
    await subject.price_its_workers()
    price, speed = subject.price, level["tokens_per_s"]
    cost = price * most_workers / 3600 / speed * 1e6 if price and speed else None
    return level | {"workers": most_workers, "dollars_per_million_tokens": cost}


def _count(workers: list[Json], *statuses: str) -> int:
    return sum(worker["status"] in statuses for worker in workers)
