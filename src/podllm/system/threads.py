"""Long computations, kept off the event loop."""

import asyncio
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

# Each busy thread delays the event loop's turn at the interpreter lock, so they queue for this one.
_POOL = ThreadPoolExecutor(1, "podllm-compute")
_BYTES_READ_INLINE = 200_000


async def compute(function: Callable[..., T], *args: Any) -> T:
    return await asyncio.wrap_future(_POOL.submit(function, *args))


async def read_json(text: bytes) -> Any:
    if len(text) <= _BYTES_READ_INLINE:
        return json.loads(text)
    # The parser keeps the interpreter lock, except while it calls Python.
    return await compute(lambda: json.loads(text, object_hook=lambda found: found))
