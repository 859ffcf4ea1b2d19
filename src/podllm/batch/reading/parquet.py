"""Parquet files, which need the extra `parquet`."""

from collections.abc import Iterator
from pathlib import Path

from pydantic_core import to_jsonable_python

from podllm.batch.reading.records import Row, find_column, no_prompt_column, row_from_columns
from podllm.errors import InvalidRequest

_ROWS_AT_ONCE = 256
_BUFFER_BYTES = 1 << 20


def read_parquet(path: Path, column: str | None) -> Iterator[tuple[int, Row]]:
    try:
        import pyarrow
        from pyarrow.parquet import ParquetFile
    except ImportError:
        raise InvalidRequest(f"Reading {path} needs pyarrow: install podllm[parquet].") from None

    try:
        # Without a buffer size a whole row group, often the whole file, is held in memory.
        with ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
            names = file.schema_arrow.names
            found = find_column(names, column)
            if not found and (column or len(names) != 1):
                raise InvalidRequest(f"{path}: {no_prompt_column(names, column)}")
            batches = file.iter_batches(_ROWS_AT_ONCE, use_threads=False)
            records = (record for batch in batches for record in batch.to_pylist())
            for number, record in enumerate(records, 1):
                values = to_jsonable_python(record, bytes_mode="base64", fallback=str)
                yield number, row_from_columns(values, found or names[0])
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise InvalidRequest(f"{path} cannot be read as Parquet: {error}") from None
