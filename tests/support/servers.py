"""Real servers for tests, checks and benchmarks."""

from contextlib import contextmanager

from builder.tools import nvidia_gpus
from tests.support.process import READY, Process

REAL = ("-m", "podllm")
FAKE = ("-m", "tests.support.fake_podllm")
"""The same commands, with `FakeEngine` in place of vLLM."""


@contextmanager
def serve(command=REAL, *, script=None, flags=(), **variables):
    """Yield a ready `podllm serve`, or a handler `script` that serves, with its `url` set."""
    arguments = [script] if script else [*command, "serve"]
    with Process(*arguments, "--port", 0, *flags, **variables) as server:
        server.url = server.wait_for(r"Listening on (http://[^\s\"]+)")[1]
        server.wait_for(READY)
        yield server


def layout_flags() -> list[str]:
    """Flags that have vLLM's own programs lay the engine out as podllm does."""
    executor = "tests.support.cpu_executor.CpuExecutor"
    return [] if nvidia_gpus() else ["--distributed-executor-backend", executor]
