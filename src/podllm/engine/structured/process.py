"""A constraint's process: it compiles the constraint, then computes masks for the engine.

An order to `validate` gets a process that checks finished answers instead.
"""

import json
import logging
import re
import resource
import selectors
import signal
import socket
import struct
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from vllm.sampling_params import StructuredOutputsParams

from podllm.engine.structured.backends import Backends, NewMatcher
from podllm.engine.structured.budget import Budget, limit_memory, limit_time, memory_in_use
from podllm.engine.structured.matchers import Matcher, Stuck, mask_words
from podllm.engine.structured.validation import AnswerValidator

logger = logging.getLogger(__name__)

# Each sequence connects, sends its job and stop tokens as JSON, and then an ADVANCE for each token.
# Each message is answered with MASK and the mask, or with STUCK and the cause.
ADVANCE = struct.Struct("qii")
"""The engine's step, the count of tokens to roll back, and the new token."""
MASK, STUCK = b"=", b"!"

# How C++ and Python say it, also where a thread's stack did not fit.
_NO_MEMORY = re.compile("bad_alloc|Resource temporarily unavailable|can't start new thread")


def run(backends: Backends, order: dict[str, Any], control: socket.socket, address: Path) -> None:
    """Try one candidate, and report each stage to `control`, so that a death can be explained."""
    budget, to_compile = Budget(**order["budget"]), Budget(**order["to_compile"])
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError):  # Short of memory, the kernel is to end this and not the engine.
        Path("/proc/self/oom_score_adj").write_text("1000")
    inherited = memory_in_use()
    if constraint := order["constraint"].get("validate"):
        report(control, compiled=True)
        limit_memory(inherited, budget.megabytes)
        _listen(AnswerValidator(constraint, budget.validate_seconds).serve, control, address)
        return
    limit_memory(inherited, to_compile.megabytes)
    limit_time(to_compile.compile_seconds)
    try:
        candidates = backends.candidates(StructuredOutputsParams(**order["constraint"]))
        candidate = candidates[order["candidate"]]
        report(control, backend=candidate.backend, candidates=len(candidates))
        new_matcher = candidate.compile()
    except Exception as error:  # Back ends trip over malformed constraints in many ways.
        if _is_out_of_memory(error):
            raise
        report(control, refusal=str(error))
        return
    report(control, compiled=True)
    limit_memory(inherited, budget.megabytes)
    limit_time(budget.mask_seconds)
    with suppress(Stuck):  # If the first mask is too costly, the next candidate can still be tried.
        new_matcher([]).mask()
    _listen(MaskServer(new_matcher, backends.vocabulary, budget).serve, control, address)


def _listen(serve: Callable[[socket.socket], None], control: socket.socket, address: Path) -> None:
    with socket.create_server(str(address), family=socket.AF_UNIX, backlog=4096) as listener:
        report(control, address=str(address))
        try:
            serve(listener)
        except Exception:
            logger.exception("A constraint's process failed.")


def report(control: socket.socket, **facts: object) -> None:
    control.sendall(json.dumps(facts).encode() + b"\n")


def _is_out_of_memory(error: BaseException | None) -> bool:
    if error is None:
        return False
    said = isinstance(error, MemoryError) or bool(_NO_MEMORY.search(str(error)))
    return said or _is_out_of_memory(error.__cause__)


class MaskServer:
    def __init__(self, new_matcher: NewMatcher, vocabulary: int, budget: Budget) -> None:
        self._new_matcher = new_matcher
        self._mask_bytes = 4 * mask_words(vocabulary)
        self._budget = budget
        self._sequences: dict[Connection, tuple[str, Matcher]] = {}
        self._step = 0
        self._spent: defaultdict[str, float] = defaultdict(float)

    def serve(self, listener: socket.socket) -> None:
        selector = selectors.DefaultSelector()
        selector.register(listener, selectors.EVENT_READ)
        while True:
            for key, _ in selector.select():
                limit_time(self._budget.mask_seconds)
                if (connection := key.data) is None:
                    connection = Connection(listener.accept()[0].detach())
                    selector.register(connection, selectors.EVENT_READ, connection)
                    continue
                try:
                    connection.send_bytes(self._answer(connection, connection.recv_bytes()))
                except (EOFError, OSError):
                    selector.unregister(connection)
                    self._sequences.pop(connection, None)
                    connection.close()

    def _answer(self, connection: Connection, message: bytes) -> bytes:
        try:
            if connection in self._sequences:
                mask = self._advance(*self._sequences[connection], *ADVANCE.unpack(message))
            else:
                job, stop_tokens = json.loads(message)
                matcher = self._new_matcher(stop_tokens)
                self._sequences[connection] = job, matcher
                mask = matcher.mask()
        except Stuck as cause:
            return STUCK + str(cause).encode()
        # A tokenizer may have more or fewer tokens than the model.
        return MASK + mask[: self._mask_bytes].ljust(self._mask_bytes, b"\0")

    def _advance(self, job: str, matcher: Matcher, step: int, back: int, token: int) -> bytes:
        if step != self._step:
            self._step = step
            self._spent.clear()
        if self._spent[job] > self._budget.step_seconds:
            raise Stuck(
                "structured_outputs is too costly for so many sequences at once: one token for "
                f"each took over {self._budget.step_seconds:g} s of CPU time. Simplify it, or "
                "send fewer prompts or samples in one job."
            )
        began = time.thread_time()
        matcher.advance(back, token)
        mask = matcher.mask()
        self._spent[job] += max(0, time.thread_time() - began - self._budget.free_seconds)
        return mask
