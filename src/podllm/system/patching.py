"""Overrides parts of another library, and checks that it still has them.

An override whose target was renamed is never called, and nothing else would say so.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

from podllm.errors import StartupError


def require(purpose: str, targets: Callable[[], object]) -> None:
    """Stop the start if a target is gone. `purpose` completes "podllm cannot ..."."""
    try:
        targets()
    except AttributeError as error:
        raise unfit_library(purpose, error) from None


def wrap(owner: Any, name: str, wrapper: Callable[..., Any], purpose: str) -> None:
    """Have `owner.name` call `wrapper` with the original function, and then every argument."""
    require(purpose, lambda: getattr(owner, name))
    original = getattr(owner, name)
    setattr(owner, name, wraps(original)(lambda *args, **kw: wrapper(original, *args, **kw)))


@contextmanager
def replaced(owner: Any, name: str, value: object) -> Iterator[None]:
    """Set `owner.name` to `value` for the block."""
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def unfit_library(purpose: str, cause: Exception) -> StartupError:
    return StartupError(
        f"podllm cannot {purpose} with the installed libraries: {cause}. "
        "Install the versions that this podllm was tested with."
    )
