"""Notices an engine that has died or frozen."""

import asyncio

from podllm.engine.runtime.shared_llm import SharedLLM
from podllm.errors import ServerError

_TICK_SECONDS = 0.25


class Health:
    def __init__(self, stall_timeout: float) -> None:
        self.cause: ServerError | None = None
        self._stall_timeout = stall_timeout
        self._quiet_seconds = 0.0
        self._broken = asyncio.Event()

    def on_step(self) -> None:
        self._quiet_seconds = 0

    async def watch(self, llm: SharedLLM) -> None:
        # Counts ticks instead of reading the clock, so a blocked event loop does not look frozen.
        try:
            while not self.check(llm):
                await asyncio.wait([llm.output_handler], timeout=_TICK_SECONDS)
                if llm.unfinished:
                    self._quiet_seconds += _TICK_SECONDS
        except Exception as error:
            self.cause = ServerError(f"The engine can no longer be watched: {error!r}")
            self._broken.set()

    def check(self, llm: SharedLLM) -> ServerError | None:
        if self.cause is None and llm.errored:
            self.cause = ServerError("The engine died. The worker's log has the cause.")
        elif self.cause is None and self._quiet_seconds > self._stall_timeout:
            self.cause = ServerError(
                f"The engine froze: it had work and made no progress for {self._stall_timeout:g} s "
                "(ENGINE_STALL_TIMEOUT)."
            )
        if self.cause:
            self._broken.set()
        return self.cause

    async def wait_broken(self) -> ServerError:
        await self._broken.wait()
        assert self.cause is not None
        return self.cause
