"""Builds a prompt from a row's columns."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from podllm.errors import InvalidRequest
from podllm.system import strict_json

# Not `str.format`, to which a column named "a.b" or "price: net" means something else.
_BRACES = re.compile(r"\{\{|\}\}|\{([^{}]+)\}|[{}]")
WRITE_BRACES = "For a brace itself, write {{ or }}."


@dataclass(frozen=True)
class Template:
    text: str
    columns: tuple[str, ...]

    @classmethod
    def read(cls, text: str) -> Self:
        marks = list(_BRACES.finditer(text))
        for mark in marks:
            if len(mark[0]) == 1:
                near = text[max(mark.start() - 20, 0) : mark.end() + 20]
                raise InvalidRequest(
                    f"The template has a lone {mark[0]} in {near!r}. {WRITE_BRACES}"
                )
        if not (columns := tuple(dict.fromkeys(mark[1] for mark in marks if mark[1]))):
            raise InvalidRequest(
                "The template names no column, so every row would get the same prompt. "
                'Put the names in braces: "Summarise {title}: {body}".'
            )
        return cls(text, columns)

    def fill(self, cells: Mapping[str, list[Any]]) -> list[Any]:
        """Return the pieces of the prompt, texts and media. Braces in a cell stay as they are."""
        pieces, end = [], 0
        for mark in _BRACES.finditer(self.text):
            pieces += [self.text[end : mark.start()], *(cells[mark[1]] if mark[1] else mark[0][0])]
            end = mark.end()
        return [*pieces, self.text[end:]]


def as_text(cell: Any) -> str:
    if cell is None or cell != cell:  # pandas writes an empty cell as NaN.
        return ""
    return cell if isinstance(cell, str) else strict_json.dumps(cell, spell_infinity=True).decode()
