"""Finds columns by name."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

PROMPT_COLUMNS = ("prompt", "text", "input", "question", "messages")
QUESTION_COLUMNS = ("instruction", "question")
CONVERSATION_COLUMNS = ("conversations", "conversation", "turns")


@lru_cache(1024)
def folded(name: str) -> str:
    """A name without its letter case and spacing."""
    return re.sub(r"[\s-]+", "_", name.strip()).casefold()


def find_column(names: Iterable[str], column: str | None) -> str | None:
    """The name, as the file spells it, of `column` or else of the usual prompt column."""
    return _find_column(tuple(names), column)


@lru_cache(1024)  # Each row asks the same.
def _find_column(names: tuple[str, ...], column: str | None) -> str | None:
    if column in names:
        return column
    usual = (*PROMPT_COLUMNS, "instruction", *CONVERSATION_COLUMNS)
    for wanted in [folded(column)] if column else usual:
        for name in names:
            if folded(name) == wanted:
                return name
    return None


def take(values: dict[str, Any], column: str) -> Any:
    """Remove a column's value, and return it."""
    name = find_column(values, column)
    return None if name is None else values.pop(name)


def listed(names: Iterable[str]) -> str:
    return ", ".join(repr(name[:60]) for name in names) or "none"


def no_prompt_column(names: Iterable[str], column: str | None) -> str:
    wanted = repr(column) if column else ", ".join(PROMPT_COLUMNS[:-1]) + " or messages"
    return (
        f"no column is named {wanted} (found: {listed(names)}). "
        "Name the prompt's with --column, or build it from several with --template."
    )
