"""One job, as the queue keeps it. Input and output stay JSON bytes, to be passed on unparsed."""

import math
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from msgspec import Raw

from podllm.system.freezes import RunningTimer
from podllm.system.tasks import Notifier


class Status(StrEnum):
    IN_QUEUE = "IN_QUEUE"
    IN_PROGRESS = "IN_PROGRESS"
    COMPLETED = "COMPLETED"
    FAILED = "FAILED"
    CANCELLED = "CANCELLED"
    TIMED_OUT = "TIMED_OUT"


OUTCOMES = (Status.COMPLETED, Status.FAILED, Status.CANCELLED, Status.TIMED_OUT)
RETRIABLE = (Status.FAILED, Status.TIMED_OUT)


@dataclass(eq=False, slots=True)
class JobRecord:
    id: str
    input: bytes
    execution_timeout: float
    ttl: float
    retention: float
    webhook: str | None = None
    headers: bytes = b"{}"
    """The request's, as JSON. Only the worker is given them."""

    status: Status = Status.IN_QUEUE
    chunks: list[bytes] = field(default_factory=list)
    """Those that no client has read yet."""
    output: bytes | None = None
    error: str | None = None
    queued_at: float = 0
    taken_at: float | None = None
    ended_at: float | None = None
    attempt_id: str = ""
    """The id that the worker knows it by, which changes when a timed-out job is retried."""
    counted_bytes: int = 0
    timer: RunningTimer | None = None
    """The next thing due: a timeout or, once ended, the expiry."""
    changed: Notifier = field(default_factory=Notifier)

    def has_ended(self) -> bool:
        return self.ended_at is not None

    def has_updates(self) -> bool:
        return bool(self.chunks) or self.has_ended()

    def receipt(self) -> dict[str, Any]:
        return {"id": self.id, "status": self.status}

    def report(self) -> dict[str, Any]:
        """What `/status` and a webhook say."""
        report = self.receipt()
        if self.taken_at is not None:
            report["delayTime"] = _milliseconds(self.taken_at - self.queued_at)
            if self.ended_at is not None:
                report["executionTime"] = _milliseconds(self.ended_at - self.taken_at)
        if self.output is not None:
            report["output"] = Raw(self.output)
        if self.error is not None:
            report["error"] = self.error
        return report

    def set_timer(self, seconds: float, *call: Any) -> None:
        """Replace the timer with one that makes `call`, or with none if `seconds` is infinite."""
        if self.timer:
            self.timer.cancel()
        self.timer = RunningTimer(seconds, *call) if seconds < math.inf else None


def _milliseconds(seconds: float) -> int:
    return round(seconds * 1000)
