"""`python -m podllm.deploy.smoke ENDPOINT` checks that a deployed endpoint does its work."""

import asyncio
import json
import os
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from typing import Annotated, Any

import typer

from podllm.client.job import Job, JobFailed
from podllm.client.lookup import resolve
from podllm.client.packing import encode
from podllm.client.results import native_chunk, read_answers
from podllm.client.target import Target
from podllm.client.transport import Transport
from podllm.errors import InvalidRequest, PodllmError, ServerError
from podllm.jobs import sse

CHECK_SECONDS = 60
_ASK = {"prompt": "Once upon a time", "temperature": 0, "ignore_eos": True}
_TOKENS = 8


async def check_native(transport: Transport) -> None:
    async with _submit(transport, max_tokens=_TOKENS) as job:
        (answer,) = read_answers(await job.result(), 1)
    _expect(f"{_TOKENS} tokens", answer.usage["output"] == _TOKENS, answer)


async def check_streaming(transport: Transport) -> None:
    async with _submit(transport, max_tokens=_TOKENS, stream=True) as job:
        streamed = [chunk async for chunk in job.chunks()]
        kept = await job.result()
    by_number = {native_chunk(chunk)["seq"]: chunk for chunk in streamed}
    in_order = bool(by_number) and list(by_number) == list(range(len(by_number)))
    _expect("chunks numbered from 0", in_order, list(by_number))
    text = _text(list(by_number.values()))
    _expect(f"the stream to equal the result, {_text(kept)!r}", text == _text(kept), text)


async def check_openai(transport: Transport) -> None:
    answer = json.loads(await _complete(transport, stream=False))
    tokens = answer.get("usage", {}).get("completion_tokens")
    _expect(f"a completion of {_TOKENS} tokens", tokens == _TOKENS, answer)


async def check_openai_streaming(transport: Transport) -> None:
    text = (await _complete(transport, stream=True)).decode()
    events, is_whole = sse.parse_all(text), text.rstrip().endswith(sse.DONE.rstrip())
    _expect("events that end in [DONE]", bool(events) and is_whole, text)
    for event in events:
        _expect("an event with choices", "choices" in event, event)


async def check_cancel(transport: Transport) -> None:
    # A very quick model can end its job before a cancel in mid-stream arrives.
    for in_mid_stream in (True, False):
        async with _submit(transport, stream=True) as job, aclosing(job.chunks()) as chunks:
            await job.id()
            if in_mid_stream:
                await anext(chunks, None)
        status = (await job.status()).get("status")
        if status != "COMPLETED":
            break
    _expect("the status CANCELLED", status == "CANCELLED", status)
    await check_native(transport)


async def check_bad_job(transport: Transport) -> None:
    outcome: object
    try:
        async with _submit(transport, max_tokens=10.5) as job:
            outcome = await job.result()
    except JobFailed as failure:
        outcome = failure.error
    named = isinstance(outcome, InvalidRequest) and outcome.param == "max_tokens"
    _expect("a refusal that names max_tokens", named, outcome)


_Check = Callable[[Transport], Awaitable[None]]
_LATER_CHECKS: dict[str, _Check] = {
    "streaming": check_streaming,
    "OpenAI": check_openai,
    "OpenAI streaming": check_openai_streaming,
    "cancel": check_cancel,
    "bad job": check_bad_job,
}


async def run_checks(target: Target, cold_start: float) -> bool:
    async with Transport(target) as transport:
        # Nothing else can pass without the first, and only it should meet a cold start.
        if not await _passes("native", check_native, transport, cold_start):
            return False
        checks = _LATER_CHECKS.items()
        results = [await _passes(name, check, transport, CHECK_SECONDS) for name, check in checks]
        return all(results)


async def _passes(name: str, check: _Check, transport: Transport, seconds: float) -> bool:
    began = time.monotonic()
    try:
        async with asyncio.timeout(seconds):
            await check(transport)
    except TimeoutError:
        problem = f"no answer within {seconds:g} s"
    except JobFailed as failure:
        problem = failure.error.message
    except PodllmError as error:
        problem = error.message
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        problem = f"an answer in an unknown form ({error!r})"
    else:
        print(f"ok      {name} ({time.monotonic() - began:.1f} s)", flush=True)
        return True
    print(f"FAILED  {name}: {problem}", flush=True)
    return False


def _submit(transport: Transport, **fields: Any) -> Job:
    return Job(transport, encode({"input": {**_ASK, "use_openai_format": False, **fields}}))


async def _complete(transport: Transport, stream: bool) -> bytes:
    """Call the OpenAI route, whose job cannot be cancelled, once a native job finds a worker."""
    await check_native(transport)
    body = encode({**_ASK, "max_tokens": _TOKENS, "stream": stream})
    return await transport.fetch("POST", "/openai/v1/completions", body)


def _text(chunks: list[Any]) -> str:
    return "".join(native_chunk(chunk)["choices"][0]["text"] for chunk in chunks)


def _expect(wanted: str, holds: bool, got: object) -> None:
    if not holds:
        raise ServerError(f"expected {wanted}, got {got!r:.300}")


def smoke(
    endpoint: Annotated[str, typer.Argument(help="Its name, id or URL.")],
    cold_start: Annotated[float, typer.Option(help="Seconds to wait for the first answer.")] = 900,
) -> None:
    """Check a deployed text-generation endpoint. Exit 0 if every check passes."""
    try:
        target = resolve(endpoint, None, os.environ)
    except PodllmError as error:
        raise typer.BadParameter(error.message) from None
    print(f"Checking {target.url}. The first job may wait for a worker to start.", flush=True)
    if not asyncio.run(run_checks(target, cold_start)):
        print("If jobs hang or lose chunks, set JOB_LOOP=sdk on the endpoint and check again.")
        raise typer.Exit(1)
    print("All checks passed.")


if __name__ == "__main__":
    typer.run(smoke)
