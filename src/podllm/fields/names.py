"""Field names: one value per field however it is spelt, and hints for misspelt ones."""

import difflib
import re
from collections.abc import Collection, Iterable
from typing import Any

from podllm.errors import InvalidRequest
from podllm.fields.casts import show

_CONSTRAINT = re.compile("schema|^regex|grammar$|ebnf|^guided_(white|decoding)")


class Fields:
    """Values by their own name, with the name that the caller typed for each."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.typed: dict[str, str] = {}

    def add(self, name: str, value: Any, typed: str) -> None:
        if name in self.values and self.values[name] != value:
            earlier = self.typed[name]
            subject = f"{typed} is given twice" if earlier == typed else f"{earlier} and {typed}"
            raise InvalidRequest(
                f"{subject}: one setting with two values, {show(self.values[name])} and "
                f"{show(value)}. Give only one.",
                typed,
            )
        self.values[name] = value
        self.typed.setdefault(name, typed)


def nearest(name: str, known: Iterable[str], likeness: float = 0.6) -> str | None:
    """The known name that `name` is most like, if any is like enough."""
    spellings = {other.lower(): other for other in known}
    matches = difflib.get_close_matches(name.lower(), spellings, n=1, cutoff=likeness)
    return spellings[matches[0]] if matches else None


def hint(name: str, known: Iterable[str]) -> str:
    """A "Did you mean" to end a message with, or nothing."""
    match = nearest(name, known)
    return f" Did you mean {match}?" if match else ""


def unknown_name(name: str, known: Collection[str], place: str) -> InvalidRequest:
    # Other servers' names for a constraint look nothing like ours.
    is_constraint = "structured_outputs" in known and _CONSTRAINT.search(name[:100])
    meant = "structured_outputs" if is_constraint else nearest(name[:100], known, likeness=0)
    return InvalidRequest(
        f"{show(name)} is not a field of {place}. The nearest known name is {meant}.",
        name[:100],
    )


def one_edit_away(name: str, known: Iterable[str]) -> str | None:
    """The known name that one added, dropped, changed or swapped letter would make of `name`."""
    return next((other for other in known if _one_edit(name, other)), None)


def _one_edit(one: str, other: str) -> bool:
    if abs(len(one) - len(other)) > 1:
        return False
    shared = min(len(one), len(other))
    start = next((at for at in range(shared) if one[at] != other[at]), shared)
    one, other = one[start:], other[start:]
    swapped = one[1:2] + one[:1] + one[2:]
    return one[1:] == other[1:] or one[1:] == other or one == other[1:] or swapped == other
