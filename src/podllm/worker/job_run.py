"""One job, from taken to delivered: serialised once, held to the limits, uploaded and logged."""

import asyncio
import logging
import re
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing, nullcontext
from typing import Any, Protocol

from podllm.errors import InvalidRequest, PodllmError, RateLimited, ServerError, read_error
from podllm.jobs.service import MAX_CHUNK_BYTES, Delivery, Reply, check_result_size, is_numbered
from podllm.system import strict_json
from podllm.system.logs import current_request_id, log_fields, redact
from podllm.worker.protocol import Unconfirmed, Undelivered

log = logging.getLogger(__name__)

_OUTPUT = b'{"output":%b}'
_LARGEST_CHUNK = MAX_CHUNK_BYTES - len(_OUTPUT % b"")
_LONGEST_MESSAGE = 8000
_QUOTATION = re.compile(r"""(["`\[{:\n]|(?<!\w)[bu]?').*""", re.DOTALL)
"""A message from its first mark that may introduce the caller's own text."""


class Uploader(Protocol):
    async def send_chunk(self, job_id: str, body: bytes, *, may_repeat: bool) -> None: ...
    async def send_result(self, job_id: str, body: bytes, *, has_stream: bool) -> None: ...


class JobRun:
    """Answers a job and uploads its output. Whatever happens, `task` ends and logs one line."""

    def __init__(
        self,
        job_id: str,
        reply: Reply,
        uploader: Uploader,
        max_bytes: int,
        slots: asyncio.Semaphore | None = None,
    ) -> None:
        self.id = job_id
        self.streamed = reply.delivery is Delivery.STREAM
        self.answering = True
        """False once only the last uploads are left, or the job was stopped."""
        self.on_answered: Callable[[], None] = lambda: None
        self.error: PodllmError | None = None
        self.result_bytes = len(_OUTPUT % b"[")
        self._reply = reply
        self._uploader = uploader
        self._max_bytes = max_bytes
        self._slot = slots or nullcontext()
        self._chunks: list[bytes] = []
        self._all_numbered = True
        self._stream_error: ServerError | None = None
        """What ended the stream early, while the job goes on to its whole result."""
        self._outcome = "undelivered"
        self._interruption: asyncio.Timeout | None = None
        self._taken_at = time.monotonic()
        self._first_chunk_at: float | None = None
        self.task = asyncio.create_task(self._run())
        self.task.add_done_callback(lambda _: self._log())

    def stop(self) -> None:
        """End the job with no result: the platform has ended it already."""
        self.answering = False
        if not self.task.cancelling() and self.task.cancel():
            self._outcome = "stopped"

    def fail(self, error: PodllmError) -> None:
        """End the job with this error, unless its answer is already whole."""
        if self.answering and not self.error:
            self.error = _public_error(error)
            if self._interruption:
                self._interruption.reschedule(0)

    async def _run(self) -> None:
        if not self.error:
            await self._answer()
        self.answering = False
        self.on_answered()
        try:
            if not self.error:
                await self._deliver_result()
            if self.error:
                if self.streamed:
                    await self._try_send(self._send_error(self.error))
                await self._send_result(strict_json.dumps({"error": self.error.text()}))
        except Undelivered as reason:
            log.error("The queue did not take the end of job %s (%s).", self.id, reason)
        else:
            self._outcome = "failed" if self.error else "completed"

    async def _answer(self) -> None:
        try:
            chunks = self._reply.chunks
            async with asyncio.timeout(None) as self._interruption, self._slot, aclosing(chunks):
                async for chunk in chunks:
                    encoded = self._add(chunk)
                    if self.streamed:
                        await self._send_chunk(encoded)
        except Undelivered as reason:
            self.error = ServerError(f"The queue did not take a chunk of the stream ({reason}).")
        except (Exception, asyncio.CancelledError) as error:
            if self.task.cancelling():
                raise asyncio.CancelledError from error
            self.error = self.error or _public_error(error)

    def _add(self, chunk: Any) -> bytes:
        """Keep a chunk for the result, and return it as JSON. Raises if it cannot be delivered."""
        self._first_chunk_at = self._first_chunk_at or time.monotonic()
        encoded = self._reply.encode(chunk)
        if self.streamed and len(encoded) > _LARGEST_CHUNK:
            raise InvalidRequest(
                f"One chunk of this stream is {len(encoded):,} bytes and cannot be split, but a "
                f"chunk may be {MAX_CHUNK_BYTES:,}. Send the job without stream, or ask for less."
            )
        self.result_bytes += len(encoded) + 1
        if not self.streamed:
            check_result_size(self.result_bytes, self._max_bytes)
        self._chunks.append(encoded)
        self._all_numbered &= is_numbered(chunk)
        if self.result_bytes > self._max_bytes:
            self._chunks.clear()
        return encoded

    async def _deliver_result(self) -> None:
        if self._reply.delivery is Delivery.WHOLE:
            for chunk in self._chunks:
                if len(chunk) <= _LARGEST_CHUNK:
                    await self._try_send(self._send_chunk(chunk))
        if self.result_bytes > self._max_bytes:
            if self._stream_error:  # Neither the stream nor the result would hold the answer.
                self.error = self._stream_error
                return
            self._chunks = [strict_json.dumps({"streamed_only": True, "usage": self._reply.usage})]
        try:
            await self._send_result(_OUTPUT % (b"[%b]" % b",".join(self._chunks)))
        except Undelivered as reason:
            self.error = ServerError(f"The queue did not take the result ({reason}).")

    async def _send_result(self, body: bytes) -> None:
        has_stream = self._reply.delivery is not Delivery.RESULT_ONLY
        await self._uploader.send_result(self.id, body, has_stream=has_stream)

    async def _send_chunk(self, chunk: bytes) -> None:
        """Add a chunk to the stream, or end the stream rather than risk an unnoticed repeat."""
        if self._stream_error:
            return
        try:
            await self._uploader.send_chunk(self.id, _OUTPUT % chunk, may_repeat=self._all_numbered)
        except Unconfirmed as reason:
            error = ServerError(
                f"The stream cannot go on: the queue did not confirm one of its chunks ({reason}), "
                f"and sending it again could repeat text. Retry, or read job {self.id}'s result.",
                code=502,
            )
            await self._send_error(error)
            self._stream_error = error

    async def _send_error(self, error: PodllmError) -> None:
        """End the stream with an error. A repeat does no harm, as a reader stops at the first."""
        if not self._stream_error:
            body = _OUTPUT % strict_json.dumps(self._reply.error_chunk(error))
            await self._uploader.send_chunk(self.id, body, may_repeat=True)

    async def _try_send(self, upload: Awaitable[None]) -> None:
        """Upload what the result repeats, so that losing it must not cost the result."""
        try:
            await upload
        except Undelivered as reason:
            log.warning("The queue did not take a chunk of job %s (%s).", self.id, reason)

    def _log(self) -> None:
        first, request_id = self._first_chunk_at, self._reply.request_id or self.id
        fields: dict[str, object] = {
            "job": self.id,
            "outcome": self._outcome,
            "input_tokens": self._reply.usage.get("input", 0),
            "output_tokens": self._reply.usage.get("output", 0),
            "first_chunk_ms": round((first - self._taken_at) * 1000) if first else None,
            "total_ms": round((time.monotonic() - self._taken_at) * 1000),
            **self._reply.labels,
        }
        if isinstance(self.error, InvalidRequest | RateLimited):
            fields |= {"error": self.error.type, "param": self.error.param}
            reason = _QUOTATION.sub("...", self.error.message[:300])
            fields |= {"status": self.error.code, "reason": reason}
        elif self.error:
            fields |= {"error": self.error.type, "message": self.error.message[:300]}
        if self._stream_error:
            fields["stream_error"] = self._stream_error.message
        if request_id != self.id:
            fields["request_id"] = request_id
        current_request_id.set(request_id)
        log_fields(log, **fields)


def _public_error(error: BaseException) -> PodllmError:
    """The error as a caller may see it: short, with no secret and no traceback."""
    if not isinstance(error, PodllmError):
        log.error("A job met an unexpected error.", exc_info=error)
        error = ServerError(f"The worker met an unexpected {type(error).__name__}; see its log.")
    message = redact(str(error.message))
    if len(message) > _LONGEST_MESSAGE:
        message = f"{message[: _LONGEST_MESSAGE // 2]} ... {message[-_LONGEST_MESSAGE // 2 :]}"
    param = error.param and redact(str(error.param))[:200]
    return read_error({**error.body()["error"], "message": message, "param": param})
