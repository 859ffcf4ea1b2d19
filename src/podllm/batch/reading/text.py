"""Opens a text file in the encoding that it was saved in."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from podllm.errors import InvalidRequest

_BLOCK_BYTES = 1 << 20
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # Before UTF-16's mark, which it begins with.
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_BINARY = re.compile(rb"\x1f\x8b|PK\x03\x04|PAR1|\x28\xb5\x2f\xfd|\xd0\xcf\x11\xe0|%PDF-")
_UTF8_CHARACTER = re.compile(rb"[\xc2\xc3][\x80-\xbf]|[\xe0-\xf4][\x80-\xbf]{2}")
# Nearly any bytes decode as Windows-1252, but Western text has no such things as these.
_NOT_WESTERN = re.compile(
    rb"""[\x81\x8d\x8f\x90\x9d]     # bytes that it leaves undefined
    | [\xc0-\xff]{4}                # a whole word of accented letters
    | [\x80-\xff]{6}
    | [a-z][\x82-\x8c\x8e\x9f\xa1-\xa5\xb3\xb9][a-z]  # a symbol or a capital inside a word
    """,
    re.VERBOSE,
)


def unreadable(path: Path, line: int, cause: str) -> InvalidRequest:
    return InvalidRequest(f"{path}, line {line}: {cause}")


def open_text(path: Path, encoding: str) -> TextIO:
    """Line ends are left alone, since those inside a quoted prompt belong to it."""
    return path.open(encoding=encoding, newline="")


def find_encoding(path: Path) -> str:
    """Name the encoding in which the whole file can be read."""
    with path.open("rb") as file:
        head = file.read(4096)
    if _BINARY.match(head):
        raise InvalidRequest(
            f"{path} is an archive or a document, not text. Unpack it, or save it as CSV."
        )
    declared = next((name for mark, name in _MARKS.items() if head.startswith(mark)), None)
    encoding = declared or _unmarked_utf16(head) or "utf-8"
    line = _first_bad_line(path, encoding)
    if line is None:
        return encoding
    if encoding == "utf-8" and _is_western(path):
        return "cp1252"
    raise unreadable(
        path,
        line,
        "the text is damaged, or its encoding is not UTF-8, UTF-16 or Windows-1252. "
        "Save the file as UTF-8.",
    )


def _unmarked_utf16(head: bytes) -> str | None:
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) <= len(head) / 8:
        return None
    return "utf-16-le" if odd > even else "utf-16-be"


def _blocks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            yield block


def _first_bad_line(path: Path, encoding: str) -> int | None:
    decoder = codecs.getincrementaldecoder(encoding)()
    line = 1
    try:
        for block in _blocks(path):
            line += decoder.decode(block).count("\n")
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        return line + error.object[: error.start].decode(error.encoding, "replace").count("\n")
    return None


def _is_western(path: Path) -> bool:
    """Whether the file is plausible as Windows-1252, and is not UTF-8 with a stray byte."""
    return not any(
        _NOT_WESTERN.search(block) or _UTF8_CHARACTER.search(block) for block in _blocks(path)
    )
