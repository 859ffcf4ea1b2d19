"""JSON Lines, JSON arrays and LMFlow's data sets."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from podllm.batch.reading.columns import folded
from podllm.batch.reading.json_scanner import JsonScanner
from podllm.batch.reading.records import RowReader
from podllm.batch.reading.row import Row
from podllm.errors import InvalidRequest
from podllm.system.text import read_blocks

_LMFLOW_COLUMNS = {"text_only": "text", "text2text": "input", "conversation": "messages"}


def read_json(path: Path, encoding: str, reader: RowReader) -> Iterator[tuple[int, Row]]:
    """Yield each row with its line. The content decides the form, and not the extension."""
    scanner = scan(path, encoding)
    if lmflow_type := find_lmflow_type(path, encoding):
        for line, instance in _instances(scanner):
            yield line, reader.from_lmflow(instance, _LMFLOW_COLUMNS[lmflow_type])
    else:
        in_array = scanner.peek() == "[" and not _holds_lists_as_rows(path, encoding)
        for line, value in scanner.items() if in_array else scanner.values():
            yield line, reader.from_json(value)
    scanner.expect_end()


def scan(path: Path, encoding: str | None = None) -> JsonScanner:
    return JsonScanner(read_blocks(path, encoding), path)


def find_lmflow_type(path: Path, encoding: str) -> str | None:
    """Return the `type` of an LMFlow data set, which may stand before or after its instances."""
    kind, has_instances = None, False
    scanner = scan(path, encoding)
    for key in map(folded, scanner.keys() if scanner.peek() == "{" else ()):
        if key == "instances" and scanner.peek() == "[":
            has_instances = True
            if kind is None:
                for _ in scanner.items():
                    pass
        elif key == "type":
            kind = folded(str(scanner.value()))
        else:
            scanner.value()
        if kind and has_instances:
            break
    if has_instances and kind not in _LMFLOW_COLUMNS:
        raise InvalidRequest(
            f'{path}: "type" must be text_only, text2text or conversation, got {kind or "none"}.'
        )
    return kind if has_instances else None


def _holds_lists_as_rows(path: Path, encoding: str) -> bool:
    """Whether the file's first list is one conversation or one prompt of token ids."""
    _, first = next(scan(path, encoding).items(), (0, None))
    is_turn = isinstance(first, dict) and first.keys() >= {"role", "content"}
    return is_turn or (type(first) is int and path.suffix.lower() != ".json")


def _instances(scanner: JsonScanner) -> Iterator[tuple[int, Any]]:
    for key in scanner.keys():  # noqa: SIM118
        if folded(key) == "instances":
            yield from scanner.items()
        else:
            scanner.value()
