"""An event loop that outlasts the code of others: a hung thread, or a call of `sys.exit`."""

import asyncio
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import uvloop

T = TypeVar("T")
log = logging.getLogger(__name__)

_EXIT_SECONDS = 5


class _DaemonThreads(ThreadPoolExecutor):
    """A thread for each call. Hung ones use up no pool, and no exit waits for them."""

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()

        def call() -> None:
            try:
                future.set_result(function(*args, **kwargs))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=call, daemon=True).start()
        return future


def new_event_loop() -> asyncio.AbstractEventLoop:
    loop = uvloop.new_event_loop()
    loop.set_default_executor(_DaemonThreads())
    return loop


def run_to_end(loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, T]) -> T:
    """Run `work` to its end. A `sys.exit` in another task fails only that task."""
    task = loop.create_task(work)
    while not task.done():
        try:
            loop.run_until_complete(task)
        except SystemExit as error:
            log.error("A task called sys.exit(%r), which does not end the worker.", error.code)
    return task.result()


def limit_wait_for_threads(exit_code: int) -> None:
    """Bound the wait at exit for threads that are no daemons, which Python leaves unbounded."""

    def watch() -> None:
        exiting.wait()
        time.sleep(_EXIT_SECONDS)
        if any(not t.daemon and t is not threading.main_thread() for t in threading.enumerate()):
            log.warning("Exiting, though a thread is still running after %d s.", _EXIT_SECONDS)
            sys.stdout.flush()
            os._exit(exit_code)

    exiting = threading.Event()
    # The functions of `atexit` run only after that wait.
    threading._register_atexit(exiting.set)  # type: ignore[attr-defined]
    threading.Thread(target=watch, daemon=True).start()
