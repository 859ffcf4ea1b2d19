"""Times the phases of a start, and gives up on one that takes too long."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from podllm.errors import HostError


class _TimeIsUp(BaseException):
    """Not an `Exception`, so that no library's catch-all swallows it."""


class StartupClock:
    """A start blocks the main thread and may not have others, so the deadline is a signal."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self._phase = "starting"

    @contextmanager
    def deadline(self, timeout: float) -> Iterator[None]:
        """Raise `HostError`, naming the phase, if the block outlasts `timeout`."""

        def ring(_signal: int, _frame: FrameType | None) -> None:
            raise _TimeIsUp(self._phase)

        previous = signal.signal(signal.SIGALRM, ring)
        signal.setitimer(signal.ITIMER_REAL, timeout)
        try:
            yield
        except _TimeIsUp as late:
            raise HostError(
                f"The start was given up after {timeout:g} s, in the phase '{late}'. "
                "If this model needs longer, raise STARTUP_TIMEOUT."
            ) from None
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, previous)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        outer, self._phase = self._phase, name
        began = time.monotonic()
        try:
            yield
        finally:
            self.seconds[name] = self.seconds.get(name, 0) + time.monotonic() - began
            self._phase = outer

    def excuse(self, seconds: float) -> None:
        """Move the deadline by time that does not count, such as a download that is moving."""
        left, _ = signal.getitimer(signal.ITIMER_REAL)
        if left:
            signal.setitimer(signal.ITIMER_REAL, left + seconds)

    def summary(self) -> str:
        return ", ".join(f"{name} {seconds:.1f} s" for name, seconds in self.seconds.items())
