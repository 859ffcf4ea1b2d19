"""Fork or spawn. A forked engine need not import vLLM again, so it starts much sooner."""

import logging
import os
from collections.abc import Mapping

from podllm.fields.values import clean, is_on
from podllm.system.fork_safety import METHOD, cuda_is_open, fork_hazard, may_fork

log = logging.getLogger(__name__)

COMPATIBILITY = "VLLM_ENABLE_CUDA_COMPATIBILITY"


class StartMethod:
    """Fork, until there is a reason to spawn. Make it before vLLM is imported."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._reason: str | None = None
        if clean(environ.get(METHOD, "")).lower() == "spawn":
            self.spawn(f"{METHOD} asks for it")
        if is_on(environ, COMPATIBILITY):
            os.environ[COMPATIBILITY] = "1"  # vLLM reads it at import, and only as 1 or true.
            self.spawn(f"{COMPATIBILITY} changes the driver only for a new process")
        if hazard := fork_hazard():
            self.spawn(f"{hazard} before podllm.run(), which a forked engine may not survive")

    @property
    def forks(self) -> bool:
        return self._reason is None

    def spawn(self, reason: str) -> None:
        self._reason = self._reason or reason
        os.environ[METHOD] = "spawn"

    def settle(self) -> None:
        """Make and log the final choice. Call it just before the engine's process starts."""
        if cuda_is_open():
            self.spawn("a library opened CUDA while vLLM prepared this model")
        if not may_fork():
            self.spawn("vLLM requires it here")
            log.info("The engine is started by spawn, the slower way, because %s.", self._reason)
        else:
            log.info("The engine is started by fork, because nothing here rules that out.")
