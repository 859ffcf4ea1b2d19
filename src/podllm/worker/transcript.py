"""One job's output on its way to the queue: serialised once, held to the limits, and logged."""

import logging
import time
from typing import Any

from podllm.errors import InvalidRequest, PodllmError, ServerError, read_error
from podllm.jobs.service import MAX_CHUNK_BYTES, Delivery, Reply, check_result_size
from podllm.system import strict_json
from podllm.system.logs import current_request_id, log_fields, redact

log = logging.getLogger(__name__)

_LONGEST_MESSAGE = 8000


def output_body(value: bytes) -> bytes:
    return b'{"output":%b}' % value


def fits_a_chunk(value: bytes) -> bool:
    return len(value) + len(output_body(b"")) <= MAX_CHUNK_BYTES


def public_error(error: BaseException) -> PodllmError:
    """The error as a caller may see it: short, with no secret and no traceback."""
    if not isinstance(error, PodllmError):
        log.error("A job met an unexpected error.", exc_info=error)
        error = ServerError(f"The worker met an unexpected {type(error).__name__}; see its log.")
    message = redact(str(error.message))
    if len(message) > _LONGEST_MESSAGE:
        message = f"{message[: _LONGEST_MESSAGE // 2]} ... {message[-_LONGEST_MESSAGE // 2 :]}"
    param = error.param and redact(str(error.param))[:200]
    fields = {"message": message, "type": error.type, "param": param, "code": error.code}
    return read_error(fields)


class Transcript:
    """The chunks of one job so far, as JSON."""

    def __init__(self, job_id: str, reply: Reply, max_result_bytes: int) -> None:
        self.pieces: list[bytes] = []
        self._job_id = job_id
        self._reply = reply
        self._max_result_bytes = max_result_bytes
        self.result_bytes = len(output_body(b"["))
        self._taken_at = time.monotonic()
        self._first_chunk_at: float | None = None

    def add(self, chunk: Any) -> bytes:
        """Return the chunk as JSON. Raises `PodllmError` when it cannot be delivered."""
        self._first_chunk_at = self._first_chunk_at or time.monotonic()
        piece = self._reply.encode(chunk)
        streamed = self._reply.delivery is Delivery.STREAM
        if streamed and not fits_a_chunk(piece):
            raise InvalidRequest(
                f"One chunk of this stream is {len(piece):,} bytes and cannot be split, but a "
                f"chunk may be {MAX_CHUNK_BYTES:,}. Send the job without stream, or ask for less."
            )
        self.result_bytes += len(piece) + 1
        if not streamed:
            check_result_size(self.result_bytes, self._max_result_bytes)
        self.pieces.append(piece)
        if self.result_bytes > self._max_result_bytes:
            self.pieces.clear()
        return piece

    def result_body(self) -> bytes:
        if self.result_bytes > self._max_result_bytes:
            summary = {"streamed_only": True, "usage": self._reply.usage}
            return output_body(strict_json.dumps([summary]))
        return output_body(b"[%b]" % b",".join(self.pieces))

    def log(self, outcome: str, error: PodllmError | None = None) -> None:
        """Write the job's one line."""
        first, request_id = self._first_chunk_at, self._reply.request_id or self._job_id
        fields: dict[str, object] = {
            "job": self._job_id,
            "outcome": outcome,
            "input_tokens": self._reply.usage.get("input", 0),
            "output_tokens": self._reply.usage.get("output", 0),
            "first_chunk_ms": round((first - self._taken_at) * 1000) if first else None,
            "total_ms": round((time.monotonic() - self._taken_at) * 1000),
        }
        if isinstance(error, InvalidRequest):  # Its message may quote the prompt.
            fields |= {"error": error.type, "param": error.param}
        elif error:
            fields |= {"error": error.type, "message": error.message[:300]}
        if request_id != self._job_id:
            fields["request_id"] = request_id
        current_request_id.set(request_id)
        log_fields(log, **fields)
