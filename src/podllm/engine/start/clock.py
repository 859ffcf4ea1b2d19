"""Times the phases of a start, and gives up on one that takes too long."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager

from podllm.errors import HostError
from podllm.system.signals import Interruption, interrupted_by


class _DeadlinePassed(Interruption):
    """Its argument is the phase."""


class StartupClock:
    """A start has no event loop and no other thread, so its deadline is SIGALRM."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self._phase = "starting"

    @contextmanager
    def deadline(self, timeout: float) -> Iterator[None]:
        """Raise `HostError`, naming the phase, if the block outlasts `timeout`."""
        try:
            with interrupted_by(signal.SIGALRM, cause=lambda: _DeadlinePassed(self._phase)):
                try:
                    signal.setitimer(signal.ITIMER_REAL, timeout)
                    yield
                finally:
                    signal.setitimer(signal.ITIMER_REAL, 0)
        except _DeadlinePassed as late:
            raise HostError(
                f"The start was given up after {timeout:g} s, in the phase '{late}'. "
                "If this model needs longer, raise STARTUP_TIMEOUT."
            ) from None

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        outer, self._phase = self._phase, name
        began = time.monotonic()
        try:
            yield
        finally:
            self.seconds[name] = self.seconds.get(name, 0) + time.monotonic() - began
            self._phase = outer

    def extend(self, seconds: float) -> None:
        """Move the deadline by time that does not count, such as a download that is moving."""
        left, _ = signal.getitimer(signal.ITIMER_REAL)
        if left:
            signal.setitimer(signal.ITIMER_REAL, left + seconds)

    def summary(self) -> str:
        return ", ".join(f"{name} {seconds:.1f} s" for name, seconds in self.seconds.items())
