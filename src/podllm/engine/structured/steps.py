"""The engine's side: fills each step's bitmask, with one round trip to each process of the pool."""

import ctypes
import mmap
import os
import pickle
import signal
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from itertools import cycle
from multiprocessing.connection import Client, Connection
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import Any

import torch

from podllm.engine.structured.backends import ENGINE_LIMITS, Backends, NewMatcher
from podllm.engine.structured.budget import Budget
from podllm.engine.structured.fork_server import ADDRESS
from podllm.engine.structured.grammar import PROCESS_LOST, DeferredGrammar
from podllm.engine.structured.masks import Ends, MaskFiller, serve_masks
from podllm.engine.structured.matchers import OverLimit, Stuck


class _MaskProcess:
    """Starts at its first use. After its death, the next one rebuilds each sequence's matcher."""

    def __init__(self, address: Path, bitmask: int, budget: Budget) -> None:
        self._address, self._budget = str(address), budget
        self._memory = bitmask, _shared_memory(8)
        self._suspect = mmap.mmap(self._memory[1], 0)
        """The job that the process is working for."""
        self._connection: Connection | None = None
        self._loaded: dict[str, bool] = {}
        self.released = deque[int | str]()

    def has_loaded(self, path: str) -> bool:
        try:
            while self._connection and self._connection.poll():
                self._receive()
            if path not in self._loaded or path in self.released:
                self._send(path)
                self._loaded[path] = False
        except (EOFError, OSError):
            self._disconnect()
            self._loaded[path] = True  # Its first step finds out whether it is to blame.
        return self._loaded[path]

    def begin(self, grammars: list[DeferredGrammar]) -> None:
        with suppress(OSError):  # `finish` finds it.
            connection = self._connect()
            self._send([one.order(connection) for one in grammars if not one.failure])

    def finish(self, grammars: list[DeferredGrammar]) -> Ends:
        """Wait for the masks. The budget bounds each token, and each death ends a job."""
        suspects = set()
        while not all(one.failure for one in grammars):
            facts: dict[str, Any] = {}
            with suppress(EOFError, OSError):
                while self._connection and "ends" not in facts:
                    facts |= self._receive()
                return Ends(facts["ends"]) if facts else self._lose(grammars)
            code, job = facts.get("exit_code"), int.from_bytes(self._suspect)
            self._disconnect()
            # Memory is shared, so a job is blamed for a crash only if a new process crashes too.
            if job in suspects and (not job or code in (None, -signal.SIGKILL)):
                return self._lose(grammars)
            if (is_slow := code == -signal.SIGPROF) or job in suspects:
                cause = self._budget.costly_token() if is_slow else self._budget.crash()
                for grammar in grammars:
                    if grammar.job == job:
                        grammar.failure = Stuck(f"structured_outputs is {cause}")
            suspects.add(job)
            # Going on from here, many deaths in one step do not each rebuild the same matchers.
            at = next((at for at, one in enumerate(grammars) if one.job == job), 0)
            grammars = grammars[at:] + grammars[:at]
            if not all(one.failure for one in grammars):
                self.begin(grammars)
        return {}

    def _lose(self, grammars: list[DeferredGrammar]) -> Ends:
        return {grammar.number: (0, Stuck(PROCESS_LOST)) for grammar in grammars}

    def _connect(self) -> Connection:
        if not self._connection:
            self._connection = Client(self._address)
            self._connection.send((serve_masks, self._budget))
            for memory in self._memory:
                send_handle(self._connection, memory, 0)
        return self._connection

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection, self._suspect[:] = None, bytes(8)
        self._loaded.clear()

    def _send(self, wanted: object) -> None:
        released = [self.released.popleft() for _ in range(len(self.released))]
        for key in released:
            self._loaded.pop(str(key), None)
        self._connect().send((released, wanted))

    def _receive(self) -> dict[str, Any]:
        assert self._connection
        facts: dict[str, Any] = self._connection.recv()
        if facts.get("loaded") in self._loaded:
            self._loaded[facts["loaded"]] = True
        return facts


class _Constraint:
    """A compiled constraint's file, for as long as a sequence follows it."""

    def __init__(self, path: str, choose_process: Callable[[bool], _MaskProcess]) -> None:
        self.path, self._choose_process = path, choose_process
        self.first_mask, self._loads_slowly = b"", False
        self.new_matcher: NewMatcher | None = None
        """None if the engine cannot follow it."""
        self.is_read = False

    @cached_property
    def process(self) -> _MaskProcess:
        process = self._choose_process(self._loads_slowly)
        weakref.finalize(self, process.released.append, self.path)
        return process

    def read(self, backends: Backends) -> None:
        try:
            compiled = pickle.loads(Path(self.path).read_bytes())
            self.first_mask, self._loads_slowly = compiled.first_mask, compiled.loads_slowly
            if compiled.fits_engine:
                self.new_matcher = backends.load(compiled, ENGINE_LIMITS)
                if compiled.backend == "choices":
                    self.first_mask = bytes(self.new_matcher(frozenset()).mask())
        finally:  # What fails here is left to the pool.
            self.is_read = True

    def is_ready(self) -> bool:
        return self.is_read and (bool(self.new_matcher) or self.process.has_loaded(self.path))


class StepMasks:
    """`new_grammar` is for the engine's input thread, and all else for the scheduler's."""

    def __init__(
        self, config: Any, tokenizer: Any, folder: Path, budget: Budget | None = None
    ) -> None:
        self._backends = backends = Backends(config, tokenizer)
        self._width, budget = backends.mask_bytes, budget or Budget()
        rows = config.scheduler_config.max_num_seqs * (1 + config.num_speculative_tokens)
        memory = _shared_memory(rows * self._width)
        self._shared = mmap.mmap(memory, 0)
        self.bitmask = torch.frombuffer(self._shared, dtype=torch.int32).view(rows, -1)
        # The step waits while a new process reloads, so slow loads are kept from others' deaths.
        for_slow, *others = (_MaskProcess(folder / ADDRESS, memory, budget) for _ in range(3))
        in_turn = cycle(others)
        self._choose_process = lambda loads_slowly: for_slow if loads_slowly else next(in_turn)
        self._constraints = weakref.WeakValueDictionary[str, Any]()
        self._filler = MaskFiller(
            self._shared, self._width, budget, lambda path: self._constraints[path].new_matcher
        )
        self._reader = ThreadPoolExecutor(1, "podllm-constraints")
        self._wanted: list[DeferredGrammar] = []

    def new_grammar(self, request: Any, job: int, path: str) -> DeferredGrammar:
        if (constraint := self._constraints.get(path)) is None:
            constraint = self._constraints[path] = _Constraint(path, self._choose_process)
            self._reader.submit(constraint.read, self._backends)
        grammar = DeferredGrammar(request, job, constraint, self._wanted.append)
        weakref.finalize(grammar, self._filler.matchers.pop, grammar.number, None)
        return grammar

    def fill(self) -> None:
        """Compute the masks that grammars have been asked for since the last call."""
        grammars = self._wanted.copy()
        self._wanted.clear()
        while grammars:
            ends, costly = self._compute([one for one in grammars if not one.failure]), []
            for grammar in grammars:
                end = ends.get(grammar.number)
                if end and isinstance(end[1], OverLimit) and not grammar.is_in_pool:
                    del self._filler.matchers[grammar.number]
                    costly.append(_moved_to_pool(grammar))
                else:
                    grammar.finish(self._shared, self._width, end)
            grammars = costly

    def _compute(self, grammars: list[DeferredGrammar]) -> Ends:
        orders, pooled = [], dict[_MaskProcess, list[DeferredGrammar]]()
        for grammar in grammars:
            if not grammar.is_in_pool and grammar.constraint.new_matcher:
                orders.append(grammar.order(self))
            else:
                pooled.setdefault(grammar.constraint.process, []).append(_moved_to_pool(grammar))
        for process, its in pooled.items():
            process.begin(its)
        ends = self._filler.fill(orders)
        for process, its in pooled.items():
            ends |= process.finish(its)
        return ends


def _moved_to_pool(grammar: DeferredGrammar) -> DeferredGrammar:
    if not grammar.is_in_pool:
        grammar.is_in_pool = True
        weakref.finalize(grammar, grammar.constraint.process.released.append, grammar.number)
    return grammar


def _shared_memory(size: int) -> int:
    # A Python that uv installs may lack `os.memfd_create`.
    memory: int = ctypes.CDLL(None).memfd_create(b"podllm-masks", 0)
    os.ftruncate(memory, size)
    return memory
