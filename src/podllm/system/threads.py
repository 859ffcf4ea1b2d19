"""Long computations, kept off the event loop."""

import asyncio
import json
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

# Each busy thread delays the event loop's turn at the interpreter lock, so they queue for this one.
_POOL = ThreadPoolExecutor(1, "podllm-compute")
_BYTES_READ_INLINE = 200_000
_SECONDS_TO_USE_A_RESULT = 1
_busy_until = 0.0


async def compute(function: Callable[..., T], *args: Any) -> T:
    def run() -> T:
        global _busy_until
        _busy_until = math.inf
        try:
            return function(*args)
        finally:
            _busy_until = time.monotonic() + _SECONDS_TO_USE_A_RESULT

    return await asyncio.wrap_future(_POOL.submit(run))


def is_computing() -> bool:
    """Whether a large value is being made, or has just been."""
    return time.monotonic() < _busy_until


async def read_json(text: bytes) -> Any:
    if len(text) <= _BYTES_READ_INLINE:
        return json.loads(text)
    # The parser keeps the interpreter lock, except while it calls Python.
    return await compute(lambda: json.loads(text, object_hook=lambda found: found))
