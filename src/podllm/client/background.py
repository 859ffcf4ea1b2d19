"""An event loop on a thread of its own, which any thread and any other loop can call into."""

import asyncio
import contextlib
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

from podllm.errors import InvalidRequest

T = TypeVar("T")


class Closed(InvalidRequest):
    def __init__(self, message: str = "This Generator is closed.", *_: object) -> None:
        super().__init__(message)


class _Call(Generic[T]):
    """A task on another thread's loop, whose future ends only once a cancel has taken effect."""

    def __init__(self, loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, T]) -> None:
        self.future: Future[T] = Future()
        self.future.set_running_or_notify_cancel()
        self._loop = loop
        loop.call_soon_threadsafe(self._begin, work)

    def cancel(self) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed, and so the call has ended.
            self._loop.call_soon_threadsafe(lambda: self.task.cancel())

    def _begin(self, work: Coroutine[Any, Any, T]) -> None:
        self.task = self._loop.create_task(work)
        self.task.add_done_callback(self._end)

    def _end(self, task: asyncio.Task[T]) -> None:
        if error := Closed() if task.cancelled() else task.exception():
            self.future.set_exception(error)
        else:
            self.future.set_result(task.result())


class Background:
    """Runs a Generator's coroutines, and cancels them when it is closed."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._loop = asyncio.new_event_loop()
        self._calls: set[_Call[Any]] = set()
        # Reentrant, because the garbage collector may close a stream in the middle of anything.
        self._lock = threading.RLock()
        self._closed = False
        self._thread = threading.Thread(target=self._loop.run_forever, name="podllm", daemon=True)
        self._thread.start()

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Run `work` and wait. Ctrl-C cancels it, and a second one skips the wait for that."""
        call = self._start(work)
        try:
            return call.future.result()
        except BaseException:
            call.cancel()
            call.future.exception()
            raise

    async def run_async(self, work: Coroutine[Any, Any, T]) -> T:
        call = self._start(work)
        future = asyncio.wrap_future(call.future)
        future.add_done_callback(lambda done: done.exception())  # Or asyncio logs it as unread.
        try:
            return await asyncio.shield(future)
        except asyncio.CancelledError:
            call.cancel()
            await asyncio.wait([future])
            raise

    def clean_up(self, work: Coroutine[Any, Any, None]) -> None:
        """Like `run`, but safe in a finalizer, which may run on this very thread or after close."""
        with contextlib.suppress(Closed):
            if threading.current_thread() is self._thread:
                self._start(work)
            else:
                self.run(work)

    async def clean_up_async(self, work: Coroutine[Any, Any, None]) -> None:
        """Like `run_async`, but a cancel does not cut the work short."""
        with contextlib.suppress(Closed):
            await asyncio.shield(asyncio.wrap_future(self._start(work).future))

    def close(
        self, last_work: Callable[[], Coroutine[Any, Any, None]], then: Callable[[], None]
    ) -> None:
        """Cancel every call, run `last_work`, end the thread, and call `then` whatever happens."""
        if os.getpid() != self._pid:
            return
        if threading.current_thread() is self._thread:
            threading.Thread(target=self.close, args=[last_work, then]).start()
            return
        with self._lock:
            self._closed = True
        try:
            _Call(self._loop, self._wind_down(last_work)).future.result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()
        finally:
            then()

    async def _wind_down(self, last_work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        tasks = [call.task for call in self._calls.copy()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await last_work()
        await self._loop.shutdown_asyncgens()

    def _start(self, work: Coroutine[Any, Any, T]) -> _Call[T]:
        if os.getpid() != self._pid:
            work.close()
            raise Closed("A Generator works only in the process that made it, not after a fork.")
        with self._lock:
            if self._closed:
                work.close()
                raise Closed
            call = _Call(self._loop, work)
            self._calls.add(call)
        call.future.add_done_callback(lambda _: self._calls.discard(call))
        return call
