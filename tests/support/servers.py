"""Real podllm processes for tests."""

from contextlib import contextmanager

from tests.support.process import READY, Process

REAL = ("-m", "podllm")
FAKE = ("-m", "tests.support.fake_podllm")
"""The same commands, with `FakeEngine` in place of vLLM."""


@contextmanager
def serve(command=REAL, **variables):
    """Yield a ready `podllm serve`, whose `url` is set."""
    with Process(*command, "serve", "--port", 0, **variables) as server:
        server.url = server.wait_for(r"Listening on (http://\S+)")[1]
        server.wait_for(READY)
        yield server
