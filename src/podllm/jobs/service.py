"""What a job loop needs from whatever answers its jobs."""

from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Protocol

from podllm.errors import InvalidRequest, PodllmError, ServerError
from podllm.jobs import sse
from podllm.jobs.room import Room
from podllm.system import strict_json

Job = dict[str, Any]
"""`{"id": ..., "input": ...}`, as the queue gave it.

An input of many values is still JSON, as `msgspec.Raw`, so that it is measured before it is parsed.
"""

MAX_CHUNK_BYTES = 1_000_000
"""RunPod's limit on one streamed upload."""


def encode_chunk(chunk: Any) -> bytes:
    try:
        return strict_json.dumps(chunk)
    except (TypeError, ValueError, RecursionError) as error:
        raise ServerError(f"The handler gave a chunk that has no JSON form: {error}") from None


def is_numbered(chunk: Any) -> bool:
    """Whether a reader can tell that this chunk is a repeat."""
    if isinstance(chunk, str):
        return sse.split_number(chunk)[0] is not None
    return isinstance(chunk, dict) and "seq" in chunk


def check_result_size(size: int, limit: int) -> None:
    if size > limit:
        raise InvalidRequest(
            f"The result is at least {size:,} bytes, over MAX_RESULT_BYTES ({limit:,}). "
            "Stream this job, or split it into several.",
            code=413,
        )


class Delivery(Enum):
    """How a job's chunks reach its caller."""

    STREAM = auto()
    """Each chunk is uploaded as it comes, and a failure is the last chunk."""
    WHOLE = auto()
    """The chunk is uploaded too when it fits, since existing clients read `/stream` for it."""
    RESULT_ONLY = auto()
    """Only the result is uploaded."""


@dataclass
class Reply:
    """One job's answer, not yet begun.

    Generation starts with the first read of `chunks` and runs ahead of the reader: what piles up
    during an upload comes as the next chunk. Closing `chunks` stops the generation. It raises
    nothing but `PodllmError`.
    """

    chunks: AsyncGenerator[Any, None]
    delivery: Delivery
    error_chunk: Callable[[PodllmError], Any]
    """The last chunk of a failed stream, in that stream's own format."""
    usage: dict[str, int] = field(default_factory=lambda: {"input": 0, "output": 0})
    """Its tokens, once `chunks` has ended or is closed."""
    request_id: str | None = None
    encode: Callable[[Any], bytes] = encode_chunk
    labels: dict[str, str] = field(default_factory=dict)
    """Its route and model, for the log, once its input has been parsed."""


Handler = Callable[[Job], Reply]
"""Never raises: a bad job gives a reply whose chunks do."""


class Lifecycle(Protocol):
    """An engine's start, health, load and end."""

    room: Room

    async def start(self) -> None:
        """Finish starting, on the event loop that will make every later call."""

    async def wait_broken(self) -> ServerError:
        """Return the cause once the engine is dead or frozen."""

    def metrics(self) -> str:
        """The engine's Prometheus series, as text."""

    async def stop(self) -> None:
        """Undo `start`."""


class Service(Lifecycle, Protocol):
    """A handler and the engine behind it."""

    def reply(self, job: Job) -> Reply: ...
