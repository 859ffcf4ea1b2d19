"""Reads a JSON file of any size one value at a time, knowing the line that each is on.

The standard decoder does the parsing. Streaming parsers report no lines, and refuse the NaN and
the long numbers that Python's own `json.dump` writes.
"""

import json
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from podllm.errors import InvalidRequest
from podllm.system.text import BLOCK_BYTES, unreadable

_LONGEST_TOKEN = 32
"""A result this near the buffer's end may come from a number or a keyword cut in two."""
_SPACE = re.compile(r"[\s\ufeff]*")  # Files that were joined keep their byte-order marks.
_decode = json.JSONDecoder().raw_decode


class JsonScanner:
    def __init__(self, blocks: Iterator[str], path: Path) -> None:
        self._blocks = blocks
        self._path = path
        self._text = ""
        self._at = 0
        self._line = 1

    def peek(self) -> str:
        """The next character that is not a space; empty at the end of the file."""
        while True:
            space = _SPACE.match(self._text, self._at)
            assert space
            self._move_to(space.end())
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _decode(self._text, self._at)
            except json.JSONDecodeError as error:
                cut_short = error.msg.startswith("Unterminated") or self._near_end(error.pos)
                fault = self._fault(error.msg.removesuffix(" at"), error.pos)
                if not (cut_short and self._read_more()):
                    raise fault from None
            except (RecursionError, ValueError):
                raise self._fault("nested too deeply, or a number too long", self._at) from None
            else:
                if not (self._near_end(end) and self._read_more()):
                    self._move_to(end)
                    return value

    def values(self) -> Iterator[tuple[int, Any]]:
        """Each value up to the end of the file, with its line."""
        while self.peek():
            yield self._line, self.value()

    def items(self) -> Iterator[tuple[int, Any]]:
        """Each item of the array that starts here, with its line."""
        for _ in self._members("[", "]"):
            yield self._line, self.value()

    def keys(self) -> Iterator[str]:
        """Each key of the object that starts here. The caller reads its value."""
        for _ in self._members("{", "}"):
            if self.peek() != '"':
                raise self._fault("expecting a name in double quotes", self._at)
            key = self.value()
            self._take(":")
            yield key

    def expect_end(self) -> None:
        if self.peek():
            raise self._fault("more follows the end of the data", self._at)

    def _members(self, opener: str, closer: str) -> Iterator[None]:
        self._take(opener)
        while self.peek() != closer:
            yield
            if self.peek() != closer:
                self._take(",")
        self._take(closer)

    def _take(self, mark: str) -> None:
        if not (found := self.peek()):
            raise self._fault("the file ends too early", self._at)
        if found != mark:
            raise self._fault(f"expecting {mark!r}", self._at)
        self._at += 1

    def _move_to(self, position: int) -> None:
        self._line += self._text.count("\n", self._at, position)
        self._at = position

    def _near_end(self, position: int) -> bool:
        return position + _LONGEST_TOKEN > len(self._text)

    def _read_more(self) -> bool:
        # Doubling keeps the cost of a very long value linear.
        more = "".join(islice(self._blocks, 1 + (len(self._text) - self._at) // BLOCK_BYTES))
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _fault(self, cause: str, position: int) -> InvalidRequest:
        # A row that lacks its end is noticed on a later line than the one to mend.
        later = self._text.count("\n", self._at, position)
        noticed = f", noticed on line {self._line + later}" if later else ""
        found = self._text[position : position + 20].partition("\n")[0].strip()
        cause = cause[0].lower() + cause[1:] + (f" at {found!r}" if found else "")
        return unreadable(self._path, self._line, f"not valid JSON ({cause}{noticed}).")
