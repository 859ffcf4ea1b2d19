"""Results as JSON Lines, or as one array."""

from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from podllm.batch.output.table import Layout, Line, Lines
from podllm.batch.reading.json_files import scan
from podllm.system import strict_json
from podllm.system.text import unreadable


def write_lines(file: BinaryIO, results: Lines, _: Layout) -> None:
    file.writelines(_one_line(result) + b"\n" for result in results())


def write_array(file: BinaryIO, results: Lines, _: Layout) -> None:
    file.write(b"[")
    for number, result in enumerate(results()):
        file.write((b",\n" if number else b"\n") + _one_line(result))
    file.write(b"\n]\n")


def read(path: Path) -> Iterator[Line]:
    scanner = scan(path)
    for line, result in scanner.items() if scanner.peek() == "[" else scanner.values():
        if not isinstance(result, dict):
            raise unreadable(path, line, "this is not a result of podllm's.")
        yield result


def _one_line(result: Line) -> bytes:
    """Escape the characters that JSON allows in text but that `splitlines` breaks at."""
    line = strict_json.dumps(result)
    for character in "\x85\u2028\u2029":
        line = line.replace(character.encode(), b"\\u%04x" % ord(character))
    return line
