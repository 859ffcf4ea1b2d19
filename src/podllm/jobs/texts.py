"""One text in a job or in a chunk."""

from collections.abc import Callable
from typing import Any


class TextView:
    """Setting `text` changes the job or the chunk that it is in."""

    __slots__ = ("_changed", "_holder", "_key", "index", "role")

    role: str
    """`system`, `user`, `assistant`, `tool` or `reasoning`."""
    index: int
    """The position of its prompt or, in a chunk, of its choice."""

    def __init__(
        self,
        holder: Any,
        key: str | int,
        role: str,
        index: int,
        changed: Callable[[str, str], None] | None = None,
    ) -> None:
        """`changed` is told the old text and the new, to bring their copies in line."""
        self._holder, self._key, self._changed = holder, key, changed
        self.role, self.index = role, index

    @property
    def text(self) -> str:
        return str(self._holder[self._key])

    @text.setter
    def text(self, text: str) -> None:
        if not isinstance(text, str):
            raise TypeError(f"text must be a str, got {type(text).__name__}")
        old, self._holder[self._key] = self.text, text
        if self._changed and text != old:
            self._changed(old, text)

    def __repr__(self) -> str:
        return f"TextView(role={self.role!r}, index={self.index}, text={self.text!r})"


def objects(value: object) -> list[dict[str, Any]]:
    """The objects in a list. Whatever is malformed is left for the handler to refuse."""
    return [one for one in value if isinstance(one, dict)] if isinstance(value, list) else []
