"""A bounded load of streamed completions, and what it measures.

It uses the OpenAI route, which queues, load balancers and `podllm serve` all have. Nothing is
retried, so that a failure is counted and not timed.
"""

import asyncio
import random
import statistics
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import aiohttp

from podllm.client.management import Json
from podllm.client.target import Target
from podllm.errors import ServerError, read_error
from podllm.jobs import sse

_WORDS = "time year people way day man thing woman life child world school state".split()  # noqa: SIM905


@dataclass(frozen=True)
class Load:
    levels: tuple[int, ...]
    """The requests at once, for one level after another."""
    rounds: int
    prompt_tokens: int
    output_tokens: int
    seconds: float
    """The limit of each level."""

    @property
    def requests(self) -> int:
        return sum(self.levels) * self.rounds


async def run_level(target: Target, load: Load, concurrency: int) -> Json:
    """Send the requests of one level, and return its figures."""
    requests, answers, errors = concurrency * load.rounds, list[tuple[float, Json]](), list[str]()

    async def caller(session: aiohttp.ClientSession, turns: Iterator[int]) -> None:
        for _ in turns:
            try:
                answers.append(await _complete(session, target.url, load))
            except ServerError as error:
                errors.append(error.message)
            except (aiohttp.ClientError, OSError, ValueError, LookupError, TypeError) as error:
                errors.append(f"{type(error).__name__}: {error}")

    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers={"Authorization": f"Bearer {target.api_key}"} if target.api_key else None,
        proxy=target.proxy,
        timeout=aiohttp.ClientTimeout(),
    ) as session:
        began, turns = time.monotonic(), iter(range(requests))
        with suppress(TimeoutError):
            async with asyncio.timeout(load.seconds), asyncio.TaskGroup() as callers:
                for _ in range(concurrency):
                    callers.create_task(caller(session, turns))
        seconds = time.monotonic() - began
    unfinished = requests - len(answers) - len(errors)
    errors += [f"Not finished within {load.seconds:g} s (--seconds)."] * unfinished
    first_token_ms = [first * 1000 for first, _ in answers]
    output_tokens = sum(usage["completion_tokens"] for _, usage in answers)
    return {
        "concurrency": concurrency,
        "answered": len(answers),
        "failed": len(errors),
        "errors": list(dict.fromkeys(errors)),
        "seconds": seconds,
        "input_tokens": sum(usage["prompt_tokens"] for _, usage in answers),
        "output_tokens": output_tokens,
        "first_token_ms": statistics.median(first_token_ms) if answers else None,
        "slowest_first_token_ms": max(first_token_ms, default=None),
        "tokens_per_s": output_tokens / seconds,
    }


async def _complete(session: aiohttp.ClientSession, url: str, load: Load) -> tuple[float, Json]:
    """Stream one completion. Return the seconds to its first token, and its usage."""
    body = {
        # Words of one token each, in a new order, so that the prefix cache cannot help.
        "prompt": " ".join(random.choices(_WORDS, k=load.prompt_tokens)),
        "max_tokens": load.output_tokens,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    began, first, usage = time.monotonic(), None, None
    async with session.post(f"{url}/openai/v1/completions", json=body) as response:
        if not response.ok:
            said = read_error(await response.read()).message
            raise ServerError(f"HTTP {response.status}: {said[:300]}")
        async for event in sse.parsed(sse.split(response.content.iter_any())):
            if "error" in event:
                raise ServerError(read_error(event).message)
            if event["choices"] and first is None:
                first = time.monotonic() - began
            usage = event.get("usage") or usage
    if first is None or usage is None:
        raise ServerError("The stream ended before its last event.")
    return first, {name: usage[name] for name in ("prompt_tokens", "completion_tokens")}
