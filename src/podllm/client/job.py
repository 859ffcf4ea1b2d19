"""One job on an endpoint, from its submission to its end."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing
from typing import Any, Self

from podllm.client.cancels import JobAddress
from podllm.client.results import Usage, native_chunk
from podllm.client.transport import Transport
from podllm.errors import InvalidRequest, PodllmError, ServerError, StartupError, read_error
from podllm.jobs import sse

_TOO_LARGE, _RATE_LIMITED, _TIMED_OUT = 413, 429, 504
_FINAL = ("COMPLETED", "FAILED", "CANCELLED", "TIMED_OUT")
# RunPod gives a lost worker's jobs to another, whose answer would not continue this one.
_RESTARTED = "The job was started again elsewhere, so its stream cannot go on."
_HOLD_MS = 5000
"""Short, because more jobs may be open than RunPod allows calls at once."""
LONG_POLL_AFTER = 10 * _HOLD_MS / 1000
"""RunPod may hold a long poll past its job's end, so only a job of this many seconds gets one."""


class JobFailed(Exception):
    """This job failed, while the endpoint can still run others. Any other error means it cannot."""

    def __init__(self, error: PodllmError) -> None:
        self.error = error


def worth_repeating(error: PodllmError | None) -> bool:
    """Whether a prompt retry may cure it. A rate limit is waited out instead."""
    lasting = (_TOO_LARGE, _RATE_LIMITED, _TIMED_OUT)
    return isinstance(error, ServerError) and error.code not in lasting


class Job:
    """Submitted as it is made. Leaving its `async with` block cancels it, unless it has ended."""

    def __init__(self, transport: Transport, body: bytes) -> None:
        self._transport = transport
        self._began = time.monotonic()
        self._ended = False
        self._address = JobAddress()
        self._unwanted = asyncio.Event()
        self._submission = asyncio.create_task(self._submit(body))
        self._cancellation: asyncio.Task[None] | None = None

    async def id(self) -> str:
        # Shielded, because a submission cut short would leave a job whose id nobody knows.
        return await asyncio.shield(self._submission)

    async def result(self) -> list[Any]:
        """Wait for the output, however long the job waits for a worker."""
        while True:
            asked = time.monotonic()
            answer = await self._wait_for_status()
            if answer.get("status") in _FINAL:
                self._ended = True
                return _output(answer)
            await self._pace(asked, longest=1.0)

    async def chunks(self) -> AsyncGenerator[Any, None]:
        """Yield what the job streams, repeats and gaps included, until it has ended."""
        while True:
            asked = time.monotonic()
            answer = await self._ask("stream")
            self._ended = answer.get("status") in _FINAL
            if items := answer.get("stream"):
                self._began = time.monotonic()
                for item in items:
                    yield item.get("output")
            elif self._ended:
                return
            else:
                await self._pace(asked, longest=0.5)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.release()

    def let_finish(self) -> None:
        """Leave the job uncancelled, once all of its answer has been read."""
        self._ended = True

    async def release(self) -> None:
        """Cancel the job unless it has ended."""
        if not self._ended:
            self._unwanted.set()
            self._cancellation = self._cancellation or self._transport.cancels.start(
                self._address, self._cancel, self._transport.is_paced
            )
            await asyncio.shield(self._cancellation)

    async def _submit(self, body: bytes) -> str:
        try:
            answer = await self._transport.call(
                "POST", "/run", body, stop=self._unwanted, job=self._address
            )
        except InvalidRequest as refusal:
            if refusal.code in (400, _TOO_LARGE):
                raise JobFailed(refusal) from None
            raise
        if "id" not in answer:
            raise ServerError(f"The endpoint gave the job no id: {answer!r:.200}")
        self._address.id = str(answer["id"])
        return self._address.id

    async def status(self) -> dict[str, Any]:
        return await self._ask("status")

    async def _wait_for_status(self) -> dict[str, Any]:
        """Long-poll /status-sync. RunPod does not document it, so /status decides if it fails."""
        query, transport, is_refused = f"?wait={_HOLD_MS}", self._transport, False
        path = f"/status-sync/{await self.id()}{query}"
        is_old = time.monotonic() - self._began >= LONG_POLL_AFTER
        if transport.has_status_sync and is_old and not self._ended:
            try:
                answer = await transport.call("GET", path, job=self._address, once=True)
            except PodllmError as error:
                is_refused = isinstance(error, InvalidRequest)
            else:
                if "status" in answer:
                    return answer
                is_refused = True
        answer = await self._ask("status", query)
        if is_refused:  # Only now is it clear that the route is missing, and not the job.
            transport.has_status_sync = False
        return answer

    async def _ask(self, route: str, query: str = "") -> dict[str, Any]:
        job_id = await self.id()
        try:
            return await self._transport.call("GET", f"/{route}/{job_id}{query}", job=self._address)
        except InvalidRequest as refusal:
            if refusal.code != 404:
                raise
            self._ended = True
            raise JobFailed(ServerError(f"The endpoint no longer knows job {job_id}.")) from None

    async def _pace(self, asked: float, longest: float) -> None:
        """Wait before the next poll, so that polling adds a tenth at most to a job's time."""
        interval = min(max((asked - self._began) / 10, 0.05), longest)
        await asyncio.sleep(asked + interval - time.monotonic())

    async def _cancel(self) -> None:
        try:
            job_id = await self._submission
        except (PodllmError, JobFailed):
            return  # There is no job.
        try:
            await self._transport.call("POST", f"/cancel/{job_id}", job=self._address)
        except InvalidRequest as refusal:
            if refusal.code != 404:
                raise


def _output(answer: dict[str, Any]) -> list[Any]:
    status, output = answer["status"], answer.get("output")
    if status == "CANCELLED":
        raise ServerError(f"Job {answer.get('id')} was cancelled by someone else.")
    if status == "COMPLETED":
        if output is None:  # What RunPod makes of an oversized result.
            message = "The job's result was lost, probably for its size. Ask for less at once."
            raise JobFailed(ServerError(message, code=_TOO_LARGE))
        return output if isinstance(output, list) else [output]
    error = read_error(answer.get("error") or "The job failed without a reason.")
    # RunPod also reports a timeout as a failure with these words.
    if status == "TIMED_OUT" or error.message.startswith("executionTimeout"):
        error = ServerError("The job outlasted the endpoint's time limit.", code=_TIMED_OUT)
    raise error if isinstance(error, StartupError) else JobFailed(error)


async def text_pieces(
    job: Job, usage: Usage, on_chunk: Callable[[Mapping[str, Any]], None]
) -> AsyncGenerator[str, None]:
    """Yield a streamed job's text once, though its chunks may be repeated or lost."""
    pieces, finished = list[str](), False

    def read(chunk: Any) -> str:
        nonlocal finished
        choice = native_chunk(chunk)["choices"][0]
        usage.update(chunk["usage"])
        on_chunk(chunk)
        finished = finished or choice["finish_reason"] is not None
        return str(choice["text"])

    async with aclosing(job.chunks()) as chunks:
        async for chunk in chunks:
            if isinstance(chunk, dict) and "error" in chunk:
                error = read_error(chunk)
                raise error if isinstance(error, StartupError) else JobFailed(error)
            # A repeat has a lower number. After a gap every number is higher.
            if (seq := native_chunk(chunk)["seq"]) == len(pieces):
                pieces.append(piece := read(chunk))
                if piece:
                    yield piece
            elif seq < len(pieces) and chunk["choices"][0]["text"] != pieces[seq] and not finished:
                raise JobFailed(ServerError(_RESTARTED))
    if finished:
        return
    yielded, whole = "".join(pieces), "".join(map(read, await _all_chunks(job)))
    if not whole.startswith(yielded):
        raise JobFailed(ServerError(_RESTARTED))
    if rest := whole.removeprefix(yielded):
        yield rest


async def event_texts(job: Job) -> AsyncGenerator[str, None]:
    """Yield an OpenAI stream's SSE text once, from a job that asked for `number_chunks`."""
    yielded: list[int] = []

    def check_repeat(number: int, text: str) -> None:
        if hash(text) != yielded[number]:
            raise ServerError(_RESTARTED)

    async with aclosing(job.chunks()) as chunks:
        async for chunk in chunks:
            number, text = sse.split_number(chunk) if isinstance(chunk, str) else (None, "")
            if number == len(yielded):
                yielded.append(hash(text))
                if is_whole := sse.is_last(sse.last_event(text)):
                    job.let_finish()
                yield text
                if is_whole:
                    return
            elif number is not None and number < len(yielded):
                check_repeat(number, text)

    for number, chunk in enumerate(await _all_chunks(job)):
        if not isinstance(chunk, str):
            raise ServerError(f"The endpoint does not stream as podllm does: {chunk!r:.300}")
        _, text = sse.split_number(chunk)
        if number < len(yielded):
            check_repeat(number, text)
        else:
            yield text


async def _all_chunks(job: Job) -> list[Any]:
    """A chunk is handed out once, so one whose reply was lost is found only in the result."""
    output = await job.result()
    if any(isinstance(chunk, dict) and chunk.get("streamed_only") for chunk in output):
        raise ServerError("Part of the stream was lost, and the answer is too large to be kept.")
    return output
