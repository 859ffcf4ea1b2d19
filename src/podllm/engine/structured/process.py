"""A process of the pool that compiles constraints and validates answers for the worker."""

import json
import pickle
import re
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from vllm.sampling_params import StructuredOutputsParams

from podllm.engine.structured.backends import Backends, Compiled
from podllm.engine.structured.budget import Budget, limit_time
from podllm.engine.structured.matchers import Stuck
from podllm.engine.structured.validation import AnswerValidator

Facts = dict[str, Any]
"""A task reports each stage, so that a death can be explained. Its last report has `result`."""

_LONGEST_REFUSAL = 900
# How C++ and Python say it, also where a thread's stack did not fit.
_NO_MEMORY = re.compile("bad_alloc|Resource temporarily unavailable|can't start new thread")

_validator = lru_cache(16)(AnswerValidator)


def run_tasks(backends: Backends, connection: Connection, budget: Budget) -> None:
    while True:
        task, seconds, arguments = connection.recv()
        limit_time(seconds)
        for facts in task(backends, budget, *arguments):
            if "result" in facts:
                limit_time(0)
            connection.send(facts)


def validate(_: Backends, __: Budget, constraint: str, text: str) -> Iterator[Facts]:
    yield {"result": _validator(constraint).verdict(text)}


def compile_to_file(
    backends: Backends, budget: Budget, constraint: str, index: int, path: Path, is_quick: bool
) -> Iterator[Facts]:
    """Try one candidate. The result is whether this process has settled it."""
    try:
        candidates = backends.candidates(StructuredOutputsParams(**json.loads(constraint)))
        candidate = candidates[index]
        yield {"backend": candidate.backend, "candidates": len(candidates)}
        if is_quick and candidate.backend != "guidance":  # The others rarely finish in time.
            yield {"result": False}
            return
        compiled = Compiled(candidate.backend, candidate.compile(), candidate.has_json)
        began = time.process_time()
        new_matcher = backends.load(compiled)
    except Exception as error:  # Back ends trip over malformed constraints in many ways.
        if _is_out_of_memory(error):
            raise
        yield {"result": True, "refusal": str(error).strip()[:_LONGEST_REFUSAL] or repr(error)}
        return
    compiled = replace(
        compiled,
        fits_engine=is_quick and candidate.is_bounded,
        loads_slowly=time.process_time() - began > budget.mask_seconds,
    )
    yield {"compiled": True}
    limit_time(budget.mask_seconds)  # If the first mask is too costly, the next candidate is tried.
    try:
        first_mask = bytes(new_matcher(frozenset()).mask())
    except Stuck:
        first_mask = b""
    limit_time(0)
    try:
        path.write_bytes(pickle.dumps(replace(compiled, first_mask=first_mask)))
    except OSError as error:
        yield {"result": True, "host_error": error}
    else:
        yield {"result": True}


def _is_out_of_memory(error: BaseException | None) -> bool:
    if error is None:
        return False
    said = isinstance(error, MemoryError) or bool(_NO_MEMORY.search(str(error)))
    return said or _is_out_of_memory(error.__cause__)
