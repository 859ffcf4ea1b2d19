from contextlib import ExitStack

import pytest

from tests.support.process import Process
from tests.support.queue import Queue


@pytest.fixture
def queue():
    with Queue(poll_seconds=0.3, ping_ms=50) as queue:
        yield queue


@pytest.fixture
def start_worker(queue):
    """Starts a scripted worker on `queue`; see its `main` for the arguments."""
    with ExitStack() as workers:

        def start(*arguments, **variables):
            variables = {**queue.environment, "SHUTDOWN_GRACE": 0, **variables}
            if variables.get("JOB_LOOP") == "sdk":  # It rounds down to whole seconds.
                variables["RUNPOD_PING_INTERVAL"] = 1000
            worker = Process("-m", "tests.worker.scripted_worker", *arguments, **variables)
            workers.enter_context(worker)
            workers.callback(worker.popen.kill)
            return worker

        yield start
