"""The worker's side: starts a process for each constraint, shares it, and ends it."""

import asyncio
import dataclasses
import hashlib
import json
import signal
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from contextvars import Context
from typing import Any, cast

from podllm.engine.structured.budget import Budget
from podllm.errors import InvalidRequest, PodllmError, ServerError

_COSTLY_AT_ONCE = 2
_MOST_IDLE = 16
_IDLE_SECONDS = 300
_LONGEST_REPORT = 2**24
_LONGEST_REFUSAL = 900


class _Process:
    """One back end's try at a constraint, as its reports tell it."""

    def __init__(self, reader: asyncio.StreamReader, budget: Budget) -> None:
        self._reader = reader
        self._budget = budget
        self.facts: dict[str, Any] = {"candidates": 1}

    async def read_until(self, *names: str) -> None:
        while self.facts.keys().isdisjoint(names):
            if not (line := await self._reader.readline()):
                raise ConnectionResetError("its fork server closed the connection")
            self.facts |= json.loads(line)
        if self.facts.get("exit_code") == -signal.SIGKILL:
            raise ChildProcessError("it was killed, and the host may be out of memory")

    def failure(self) -> str:
        if "refusal" in self.facts:
            cause = self.facts["refusal"].strip()[:_LONGEST_REFUSAL]
        elif self.facts["exit_code"] != -signal.SIGPROF:
            cause = f"too costly, it needs over {self._budget.megabytes:,} MB or crashed"
        elif "compiled" in self.facts:
            cause = f"too costly, one token took over {self._budget.mask_seconds:g} s of CPU time"
        else:
            cause = (
                f"too costly, compiling took over {self._budget.compile_seconds:g} s of CPU time"
            )
        return f"{self.facts['backend']}: {cause}" if "backend" in self.facts else cause


@dataclasses.dataclass(eq=False)
class Constraint:
    address: str = ""
    """Where the engine gets masks, or the worker a verdict."""
    failure: PodllmError | None = None
    settled: asyncio.Event = dataclasses.field(default_factory=asyncio.Event)
    """Set once it has an address or a failure."""
    users: int = 0
    task: asyncio.Task[None] = dataclasses.field(init=False)
    """Holds the process, and returns when that has ended."""

    async def cause_of_end(self) -> str:
        """For when the engine has lost the process. A failure of the host's is raised."""
        await asyncio.wait([self.task])
        assert self.failure
        if isinstance(self.failure, ServerError):
            raise ServerError(self.failure.message)
        return self.failure.message


class ConstraintPool:
    def __init__(self, fork_server: str, budget: Budget) -> None:
        self._fork_server = fork_server
        self._budget = budget
        self._costly_turn = asyncio.Semaphore(_COSTLY_AT_ONCE)
        self._constraints: dict[bytes, Constraint] = {}
        self._idle: dict[bytes, asyncio.TimerHandle] = {}

    @asynccontextmanager
    async def compiled(self, fields: dict[str, Any]) -> AsyncIterator[Constraint]:
        """`fields` are those of `StructuredOutputsParams`. A compile ends with its last user."""
        key = hashlib.sha256(json.dumps(fields).encode()).digest()
        if (constraint := self._constraints.get(key)) is None:
            constraint = self._constraints[key] = Constraint()
            constraint.task = asyncio.create_task(
                self._hold(key, constraint, fields), context=Context()
            )
        self._cancel_expiry(key)
        constraint.users += 1
        try:
            await constraint.settled.wait()
            if failure := constraint.failure:
                raise type(failure)(failure.message, failure.param)
            yield constraint
        finally:
            constraint.users -= 1
            if not constraint.users and self._constraints.get(key) is constraint:
                self._mark_idle(key, constraint)

    async def validate(self, constraint: dict[str, Any], text: str) -> str | None:
        """Return how a finished answer breaks its schema, in words that follow "The answer"."""
        async with self.compiled({"validate": constraint}) as validator:
            with suppress(OSError):
                reader, writer = await asyncio.open_unix_connection(validator.address)
                with closing(writer):
                    writer.write(json.dumps(text).encode())
                    writer.write_eof()
                    if verdict := await reader.read():
                        return cast(str | None, json.loads(verdict))
        raise ServerError("The process that checks answers against their schema ended.")

    def _mark_idle(self, key: bytes, constraint: Constraint) -> None:
        if not constraint.settled.is_set():
            self._evict(key)
            return
        self._idle[key] = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._evict, key)
        if len(self._idle) > _MOST_IDLE:
            self._evict(next(iter(self._idle)))

    def _cancel_expiry(self, key: bytes) -> None:
        if expiry := self._idle.pop(key, None):
            expiry.cancel()

    def _remove(self, key: bytes) -> Constraint:
        self._cancel_expiry(key)
        return self._constraints.pop(key)

    def _evict(self, key: bytes) -> None:
        self._remove(key).task.cancel()

    async def _hold(self, key: bytes, constraint: Constraint, fields: dict[str, Any]) -> None:
        try:
            async with AsyncExitStack() as lifetime:
                process = await self._compile(fields, lifetime)
                constraint.address = process.facts["address"]
                constraint.settled.set()
                await process.read_until("exit_code")
            constraint.failure = _refusal([process.failure()])
            self._remove(key)
        except InvalidRequest as refusal:  # It is remembered, so a retry costs nothing.
            constraint.failure = refusal
        except OSError as error:
            constraint.failure = ServerError(f"The process for structured_outputs failed: {error}")
            self._remove(key)
        constraint.settled.set()

    async def _compile(self, fields: dict[str, Any], lifetime: AsyncExitStack) -> _Process:
        failures: list[str] = []
        while True:
            order = {"constraint": fields, "candidate": len(failures)}
            process = await self._start(order, self._budget.for_first_try(), lifetime)
            if process.facts.keys().isdisjoint({"compiled", "refusal"}):
                async with self._costly_turn:
                    process = await self._start(order, self._budget, lifetime)
            if "address" in process.facts:
                return process
            failures.append(process.failure())
            if len(failures) >= process.facts["candidates"]:
                raise _refusal(failures)

    async def _start(
        self, order: dict[str, Any], to_compile: Budget, lifetime: AsyncExitStack
    ) -> _Process:
        reader, writer = await asyncio.open_unix_connection(
            self._fork_server, limit=_LONGEST_REPORT
        )
        lifetime.callback(writer.close)
        budgets = {"budget": vars(self._budget), "to_compile": vars(to_compile)}
        writer.write(json.dumps(order | budgets).encode() + b"\n")
        process = _Process(reader, self._budget)
        await process.read_until("address", "exit_code")
        return process


def _refusal(causes: list[str]) -> InvalidRequest:
    return InvalidRequest(
        f"structured_outputs cannot be used. {'; '.join(causes)}", "structured_outputs"
    )
