"""Parquet files, which need the extra `parquet`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from podllm.batch.reading.records import Row, RowReader
from podllm.errors import InvalidRequest

_ROWS_AT_ONCE = 256
_BUFFER_BYTES = 1 << 20


def read_parquet(path: Path, reader: RowReader) -> Iterator[tuple[int, Row]]:
    for number, record in enumerate(parquet_records(path), 1):
        if number == 1 and (problem := reader.missing_column_message(record)):
            raise InvalidRequest(f"{path}: {problem}")
        values = to_jsonable_python(record, bytes_mode="base64", fallback=str)
        yield number, reader.from_table(values, next(iter(values)))


def parquet_records(path: Path) -> Iterator[dict[str, Any]]:
    try:
        import pyarrow
        from pyarrow.parquet import ParquetFile
    except ImportError:
        raise InvalidRequest(f"Reading {path} needs pyarrow: install podllm[parquet].") from None

    try:
        # Without a buffer size a whole row group, often the whole file, is held in memory.
        with ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
            for batch in file.iter_batches(_ROWS_AT_ONCE, use_threads=False):
                yield from batch.to_pylist()
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise InvalidRequest(f"{path} cannot be read as Parquet: {error}") from None
