"""The worker's side: has constraints compiled and answers validated by a few processes."""

import asyncio
import json
import pickle
import signal
import socket
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from contextvars import Context
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast
from uuid import uuid4
from weakref import WeakValueDictionary

from podllm.engine.structured import process
from podllm.engine.structured.budget import Budget
from podllm.engine.structured.fork_server import ADDRESS, ForkServer
from podllm.engine.structured.process import Facts
from podllm.engine.structured.validation import unchecked
from podllm.errors import InvalidRequest, ServerError

_PROCESSES_PER_LANE = 2
_MOST_IDLE = 16


class _Lane:
    """Processes whose tasks have a like budget, so that a cheap one never waits for a costly."""

    def __init__(self, server: ForkServer, budget: Budget) -> None:
        self._server, self._budget = server, budget
        self._turn = asyncio.Semaphore(_PROCESSES_PER_LANE)
        self.idle: list[socket.socket] = []

    async def run(self, task: Callable[..., Any], seconds: float, *arguments: Any) -> Facts:
        """Return what the task reported, with `exit_code` if it passed its budget."""
        async with self._turn:
            for _ in range(_PROCESSES_PER_LANE + 1):  # Each idle process may have been killed.
                with suppress(EOFError, ConnectionError):
                    facts = await self._try((task, seconds, arguments))
                    if facts.get("exit_code") != -signal.SIGKILL:
                        return facts
        raise ChildProcessError("it was killed, and the host may be out of memory")

    async def _try(self, order: object) -> Facts:
        is_new, facts = not self.idle, Facts()
        peer = socket.socket(socket.AF_UNIX) if is_new else self.idle.pop()
        try:
            if is_new:
                await self._server.ensure_running()
                peer.setblocking(False)
                peer.connect(str(self._server.folder / ADDRESS))
                await _send(peer, (process.run_tasks, self._budget))
            with suppress(ConnectionError):  # Its exit code is still to be read.
                await _send(peer, order)
            while facts.keys().isdisjoint({"result", "exit_code"}):
                facts |= pickle.loads(await _read(peer, int.from_bytes(await _read(peer, 4))))
            return facts
        finally:
            if "result" in facts:
                self.idle.append(peer)
            else:
                peer.close()  # This ends the process, so a cancel stops its work.


@dataclass
class _Constraint:
    path: Path
    refusal: asyncio.Task[str | None]
    """It is remembered, so a retry costs nothing."""
    users: int = 0


class ConstraintPool:
    def __init__(self, server: ForkServer, budget: Budget) -> None:
        self._server, self._budget = server, budget
        self._lanes = [_Lane(server, budget) for _ in range(3)]
        self._constraints: dict[str, _Constraint] = {}
        self._idle: list[str] = []
        self._validating = WeakValueDictionary[str, asyncio.Lock]()

    @asynccontextmanager
    async def compiled(self, fields: dict[str, Any]) -> AsyncIterator[Path]:
        """Yield the file of compiled `StructuredOutputsParams`. A compile ends with its users."""
        key = json.dumps(fields)
        if (constraint := self._constraints.get(key)) is None:
            path = self._server.folder / uuid4().hex
            compiling = self._compile(key, fields.get("choice"), path)
            task = asyncio.create_task(compiling, context=Context())
            constraint = self._constraints[key] = _Constraint(path, task)
        elif not constraint.users:
            self._idle.remove(key)
        constraint.users += 1
        try:
            with _as_server_error():
                refusal = await asyncio.shield(constraint.refusal)
                await self._server.ensure_running()  # The engine may need it.
            if refusal:
                message = f"structured_outputs cannot be used. {refusal}"
                raise InvalidRequest(message, "structured_outputs")
            yield constraint.path
        finally:
            constraint.users -= 1
            if not constraint.users:
                self._mark_idle(key, constraint)

    async def validate(self, constraint: dict[str, Any], text: str) -> str | None:
        """Return how a finished answer breaks its schema, in words that follow "The answer"."""
        key, most = json.dumps(constraint), self._budget.validate_seconds
        # One schema's answers take turns, so that they cannot fill the lanes.
        async with self._validating.setdefault(key, asyncio.Lock()):
            for lane, seconds in zip(self._lanes, (self._budget.quick_seconds, most), strict=False):
                with _as_server_error():
                    facts = await lane.run(process.validate, seconds, key, text)
                if "result" in facts:
                    return cast(str | None, facts["result"])
        is_slow = facts["exit_code"] == -signal.SIGPROF
        return unchecked(f"that took over {most:g} s of CPU time" if is_slow else "that crashed")

    def close(self) -> None:
        for lane in self._lanes:
            while lane.idle:
                lane.idle.pop().close()

    def _mark_idle(self, key: str, constraint: _Constraint) -> None:
        task = constraint.refusal
        if not task.done() or task.cancelled() or task.exception():
            self._evict(key)
            return
        self._idle.append(key)
        if len(self._idle) > _MOST_IDLE:
            self._evict(self._idle.pop(0))

    def _evict(self, key: str) -> None:
        constraint = self._constraints.pop(key)
        constraint.refusal.cancel()
        constraint.path.unlink(missing_ok=True)

    async def _compile(self, constraint: str, choices: list[str] | None, path: Path) -> str | None:
        """Return why no back end takes it, if none does."""
        if short := self._server.backends.short_choices(choices):
            path.write_bytes(pickle.dumps(short))
            return None
        failures: list[str] = []
        while failure := self._failure(facts := await self._try(constraint, len(failures), path)):
            failures.append(f"{facts['backend']}: {failure}" if "backend" in facts else failure)
            if len(failures) >= facts.get("candidates", 1):
                return "; ".join(failures)
        return None

    async def _try(self, constraint: str, candidate: int, path: Path) -> Facts:
        most = self._budget.compile_seconds
        budgets = min(self._budget.quick_seconds, most), most / 10, most
        for lane, seconds in zip(self._lanes, budgets, strict=True):
            arguments = constraint, candidate, path, lane is self._lanes[0]
            facts = await lane.run(process.compile_to_file, seconds, *arguments)
            if facts.get("result") or "compiled" in facts:
                break
        if error := facts.get("host_error"):
            raise error
        return facts

    def _failure(self, facts: Facts) -> str | None:
        if "result" in facts:
            return cast(str | None, facts.get("refusal"))
        if facts["exit_code"] != -signal.SIGPROF:
            return self._budget.crash()
        if "compiled" in facts:
            return self._budget.costly_token()
        return f"too costly, compiling took over {self._budget.compile_seconds:g} s of CPU time"


@contextmanager
def _as_server_error() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ServerError(f"The process for structured_outputs failed: {error}") from None


async def _send(peer: socket.socket, value: object) -> None:
    """Frame it as a `multiprocessing` connection does."""
    data = pickle.dumps(value)
    await asyncio.get_running_loop().sock_sendall(peer, len(data).to_bytes(4) + data)


async def _read(peer: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := await asyncio.get_running_loop().sock_recv(peer, size - len(data))):
            raise EOFError
        data += more
    return data
