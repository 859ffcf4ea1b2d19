"""What the soak's platform does to a worker: faults, lost replies, an outage and freezes."""

import random

from tests.support.process import Process
from tests.support.queue import Fault, Queue, Request

FAULTY_SHARE = 0.03
FREEZES = {0.1: "kept", 0.3: "closed", 0.8: "silently dropped"}
"""By the share of the jobs that has ended: what becomes of the connections."""

_REFUSALS = [Fault(status=status) for status in (429, 500, 502, 503)] + [
    Fault(status=429, headers={"Retry-After": "1"}),
    Fault(reset=True),
    Fault(delay=0.5),
]
_LOST_REPLIES = [Fault(reset=True, accepted=True), Fault(502, accepted=True)]
_SILENCES = [Fault(504, delay=3600), Fault(504, delay=3600, accepted=True)]
_UPLOAD_FAULTS = 20 * [*_REFUSALS, *_LOST_REPLIES] + _SILENCES
_POLL_FAULTS = [*_REFUSALS, Fault(status=200, body=b"<html>"), Fault(status=200, body=b"[1]")]


class Saboteur:
    """Decides each request's fate, and notes what the worker cannot be sure of."""

    def __init__(self, seed: int) -> None:
        self.outage_ends = 0.0
        self.faults = 0
        self.unanswered: set[int] = set()
        self.in_doubt: set[str | None] = set()
        """The jobs with an upload that may or may not have been stored."""
        self._chance = random.Random(seed)

    def __call__(self, request: Request) -> Fault | None:
        if request.job_id and request.at < self.outage_ends:
            fault = Fault(status=503)
        elif self._chance.random() < FAULTY_SHARE:
            fault = self._chance.choice(_UPLOAD_FAULTS if request.job_id else _POLL_FAULTS)
        else:
            return None
        self.faults += 1
        if fault.accepted:
            self.unanswered.add(id(request))
        if fault.reset or fault.status in (500, 502, 504):
            self.in_doubt.add(request.job_id)
        return fault

    def freeze(self, worker: Process, queue: Queue, seconds: float, connections: str) -> None:
        with worker.frozen(seconds):
            if connections != "kept":
                self.in_doubt |= queue.held
                queue.drop_connections(silently=connections != "closed")
