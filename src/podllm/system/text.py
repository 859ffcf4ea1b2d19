"""Reads text files strictly: by a byte-order mark, and otherwise as UTF-8 or a named encoding.

A code page cannot be told from its bytes, so nothing is guessed and no character is replaced.
"""

import codecs
import io
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

import webencodings

from podllm.errors import InvalidRequest

BLOCK_BYTES = 1 << 18
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd"}


class UnreadableFile(InvalidRequest, ValueError):
    """A fault in a file's content."""


def unreadable(path: Path, line: int, cause: str) -> UnreadableFile:
    return UnreadableFile(f"{path}, line {line}: {cause}")


def format_of(path: Path) -> str:
    """Return the extension of a file's content: `.csv` for `rows.CSV.gz`."""
    suffix = path.suffix.lower()
    return Path(path.stem).suffix.lower() if suffix in _COMPRESSIONS else suffix


def read_blocks(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Decode a file of any size, piece by piece. `encoding` is given where `--encoding` applies."""
    name = encoding or "utf-8"
    fallback = webencodings.Encoding(name, codecs.lookup(name))
    line = 1
    with closing(_read_bytes(path)) as blocks:
        try:
            for text in webencodings.iter_decode(blocks, fallback, "strict")[0]:
                # UTF-16 without a mark can be valid UTF-8, with NULs between its letters.
                if line == 1 and text.count("\0", 0, 100) > 1:
                    raise UnicodeError
                line += _line_ends(text)
                yield text
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                line += _line_ends(error.object[: error.start].decode(error.encoding, "replace"))
            cause = f"the text is damaged, or is not {name.removesuffix('-sig').upper()}."
            option = ", or name its encoding, such as --encoding cp1252" if encoding else ""
            raise unreadable(path, line, f"{cause} Save the file as UTF-8{option}.") from None


def read_lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Decode a file line by line. Each line keeps its end, which may be part of a quoted cell."""
    last: list[str] = []
    for text in read_blocks(path, encoding):
        lines = io.StringIO("".join([*last, text]), newline="").readlines()
        yield from lines[:-1]
        last = lines[-1:]
    yield from last


def read_text(path: Path) -> str:
    """Decode a small file, with its line ends made `\\n`."""
    return io.StringIO("".join(read_blocks(path)), newline=None).read()


def _read_bytes(path: Path) -> Generator[bytes, None, None]:
    with path.open("rb") as file:
        if not (compression := _COMPRESSIONS.get(path.suffix.lower())):
            yield from iter(partial(file.read, BLOCK_BYTES), b"")
            return
        from fsspec.compression import compr

        try:
            yield from iter(partial(compr[compression](file, mode="rb").read, BLOCK_BYTES), b"")
        except Exception as error:  # Each codec has errors of its own.
            raise UnreadableFile(f"{path} cannot be unpacked as {compression}: {error}") from None


def _line_ends(text: str) -> int:
    return text.count("\n") or text.count("\r")
