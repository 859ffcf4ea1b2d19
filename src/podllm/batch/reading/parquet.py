"""Parquet files, which need the extra `parquet`, and other records with typed columns."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from pydantic_core import to_jsonable_python

from podllm.batch.reading.columns import find_column
from podllm.batch.reading.records import RowReader
from podllm.batch.reading.row import Row
from podllm.errors import InvalidRequest

ROWS_AT_ONCE = 64
_BUFFER_BYTES = 1 << 20


def read_records(
    records: Iterable[dict[str, Any]], reader: RowReader, source: object, is_json: bool = False
) -> Iterator[tuple[int, Row]]:
    """Records that were JSON are read as such, so they may be jobs or a provider's lines."""
    for number, record in enumerate(records, 1):
        is_request = is_json and find_column(record, "custom_id")
        if number == 1 and not is_request and (problem := reader.missing_column_message(record)):
            raise InvalidRequest(f"{source}: {problem}")
        read = reader.from_json if is_json and len(record) > 1 else reader.from_table
        yield number, read(_as_json(record))


def parquet_records(path: Path) -> Iterator[dict[str, Any]]:
    try:
        import pyarrow
    except ImportError:
        raise InvalidRequest(f"Reading {path} needs pyarrow: install podllm[parquet].") from None

    try:
        for batch in parquet_batches(path):
            yield from batch.to_pylist()
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise InvalidRequest(f"{path} cannot be read as Parquet: {error}") from None


def parquet_batches(source: Path | IO[bytes]) -> Iterator[Any]:
    from pyarrow.parquet import ParquetFile

    # Without a buffer a whole row group is held in memory. With one, a remote file's columns
    # would be fetched in turns, in many small requests.
    buffer_size = _BUFFER_BYTES if isinstance(source, Path) else 0
    with ParquetFile(source, buffer_size=buffer_size, pre_buffer=False) as file:
        yield from file.iter_batches(ROWS_AT_ONCE, use_threads=False)


def _as_json(value: Any) -> Any:
    """Convert a value to JSON's types. Bytes that are no text stay, since they may be media."""
    if isinstance(value, dict):
        return {name: _as_json(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if not isinstance(value, bytes):
        return to_jsonable_python(value, fallback=str)
    with suppress(UnicodeDecodeError):
        return value if b"\0" in value else value.decode()
    return value
