"""Child processes, forked or spawned. None outlives its parent."""

import asyncio
import ctypes
import json
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, Generic, Self, TypeVar

import psutil

from podllm.errors import HostError, PodllmError
from podllm.system.json_logs import use_json_logs
from podllm.system.logs import JSON_LOGS
from podllm.system.signals import reset_signals

T = TypeVar("T")
log = logging.getLogger(__name__)

_PR_SET_PDEATHSIG = 1
_LONGEST_TEMPORARY_FOLDER = 50  # A socket's path may have 103 bytes, and vLLM's names take 36.
_kept_running: set["KeptRunning"] = set()


def die_with_parent(parent_pid: int) -> None:
    """Have the kernel kill this process when its parent ends, even by SIGKILL.

    Linux ties this to the parent's thread that started the child, so start it from one that lasts.
    """
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent_pid:
        os._exit(1)


def spawn(arguments: Sequence[str], payload: object, **options: Any) -> subprocess.Popen[bytes]:
    """Start a new interpreter, which calls `read_payload` first. `options` go to `Popen`."""
    # -P keeps the working folder's files from shadowing imports. The new session gets no Ctrl-C.
    command = [sys.executable, "-P", *arguments]
    child = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True, **options)
    assert child.stdin
    with suppress(BrokenPipeError), child.stdin:  # Any user could read a secret in an argument.
        child.stdin.write(json.dumps([os.getpid(), payload]).encode())
    return child


class KeptRunning:
    """A spawned child, which `replace_dead_children` starts again if it fails."""

    def __init__(self, name: str, arguments: Sequence[str], payload: object, fd: int) -> None:
        self.name = name
        self.start = partial(spawn, arguments, payload, pass_fds=[fd])
        self.process = self.start()
        _kept_running.add(self)

    def kill(self) -> None:
        _kept_running.remove(self)
        self.process.kill()


async def replace_dead_children() -> None:
    """Run until cancelled, on a thread that lasts."""
    while True:
        await asyncio.sleep(1)
        for child in [*_kept_running]:
            if code := child.process.poll():
                log.warning("The %s ended with code %d, and is started again.", child.name, code)
                child.process = child.start()


def read_payload() -> Any:
    """In a spawned child: tie its life to the parent's, and return what `spawn` was given."""
    parent_pid, payload = json.load(sys.stdin)
    die_with_parent(parent_pid)
    if JSON_LOGS in os.environ:
        use_json_logs()
    return payload


def socket_folder() -> str:
    """Make a folder for Unix sockets that no other user can enter. The caller removes it."""
    fits = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMPORARY_FOLDER
    return tempfile.mkdtemp(prefix="podllm-", dir=None if fits else "/tmp")


class Forked(Generic[T]):
    """Calls `function` in a forked child, at once. Leaving the `with` block ends the child.

    Work beside a start runs here, because the engine cannot fork from a process with threads.
    """

    def __init__(self, function: Callable[[], T]) -> None:
        context = multiprocessing.get_context("fork")
        self._outcome, sender = context.Pipe(duplex=False)
        self.process = context.Process(target=_call, args=(function, sender, os.getpid()))
        self.process.start()
        sender.close()

    def done(self, timeout: float) -> bool:
        return self._outcome.poll(timeout)

    def result(self) -> T:
        """Wait for the value. A `PodllmError` comes back as itself, another as `RuntimeError`."""
        try:
            outcome: T | Exception = self._outcome.recv()
        except EOFError:
            self.process.join()
            raise HostError(
                f"A process of the start ended with code {self.process.exitcode}. "
                "The host may be out of memory."
            ) from None
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.join()
        self._outcome.close()


def in_fork(function: Callable[[], T]) -> T:
    """Call `function` where its side effects, such as opening CUDA, cannot reach this process."""
    with Forked(function) as child:
        return child.result()


def _call(function: Callable[[], object], sender: Connection, parent_pid: int) -> None:
    die_with_parent(parent_pid)
    reset_signals(signal.SIGINT)  # On Ctrl-C the parent ends it.
    try:
        sender.send(function())
    except PodllmError as error:
        sender.send(error)
    except Exception:
        sender.send(RuntimeError(traceback.format_exc()))


def in_sessions(sessions: Container[int]) -> list[psutil.Process]:
    """The processes of these sessions, including those whose parent has ended."""
    found = []
    for process in psutil.process_iter():
        with suppress(OSError):
            if os.getsid(process.pid) in sessions:
                found.append(process)
    return found


def kill_all(processes: list[psutil.Process], timeout: float = 20) -> None:
    """Kill them and wait until they are gone, since a dying process still holds its GPU."""
    deadline = time.monotonic() + timeout
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    for process in processes:
        # An orphan stays a zombie where init does not reap. Its last thread closes its files.
        with suppress(psutil.Error):
            while time.monotonic() < deadline and (
                process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
            ):
                time.sleep(0.01)
