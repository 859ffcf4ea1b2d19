"""Results as Parquet with typed columns. It needs the extra `parquet`."""

from collections.abc import Iterator
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from podllm.batch.output.table import Layout, Line, Lines
from podllm.batch.reading.template import as_text
from podllm.errors import InvalidRequest

_LINES_AT_ONCE = 256
_ROW_GROUP_BYTES = 4 << 20


class _TypeMismatch(Exception):
    """Its argument names a column with a value that its type cannot hold."""


def check_installed(output: Path) -> None:
    if not find_spec("pyarrow"):
        raise InvalidRequest(f"Writing {output} needs pyarrow: install podllm[parquet].")


def write(file: BinaryIO, lines: Lines, layout: Layout) -> None:
    """Write typed columns. One of mixed types holds text, with JSON for what is not text."""
    import pyarrow

    types = _find_types(lines, layout)
    while True:
        try:
            return _write(file, lines, pyarrow.schema(types.items()))
        except _TypeMismatch as mismatch:
            types[mismatch.args[0]] = pyarrow.string()
            file.seek(0)
            file.truncate()


def _find_types(lines: Lines, layout: Layout) -> dict[str, Any]:
    import pyarrow

    known = {
        "string": pyarrow.string(),
        "integer": pyarrow.int64(),
        "number": pyarrow.float64(),
        "boolean": pyarrow.bool_(),
        "vector": pyarrow.list_(pyarrow.float32()),
    }
    types = {name: known.get(kind or "", pyarrow.null()) for name, kind in layout.columns.items()}
    settled = {name for name, kind in layout.columns.items() if kind in known}
    for some in _chunks(lines):
        for name in {name: None for line in some for name in line if name not in settled}:
            try:
                found = pyarrow.array([line.get(name) for line in some]).type
                both = [pyarrow.schema([(name, kind)]) for kind in (types.get(name, found), found)]
                types[name] = pyarrow.unify_schemas(both, promote_options="permissive").types[0]
            except (pyarrow.ArrowException, OverflowError):
                types[name] = pyarrow.string()
                settled.add(name)
    # Parquet has no object without fields.
    return {
        name: pyarrow.string() if kind == pyarrow.null() or "struct<>" in str(kind) else kind
        for name, kind in types.items()
    }


def _write(file: BinaryIO, lines: Lines, schema: Any) -> None:
    import pyarrow
    from pyarrow.parquet import ParquetWriter

    with ParquetWriter(file, schema) as writer:
        group: list[Any] = []
        for some in _chunks(lines):
            group.append(
                pyarrow.record_batch([_array(some, field) for field in schema], schema=schema)
            )
            if sum(batch.nbytes for batch in group) >= _ROW_GROUP_BYTES:
                writer.write_table(pyarrow.Table.from_batches(group))
                group = []
        if group:
            writer.write_table(pyarrow.Table.from_batches(group))


def _array(lines: list[Line], field: Any) -> Any:
    import pyarrow

    values = [line.get(field.name) for line in lines]
    if field.type == pyarrow.string():
        return pyarrow.array([None if v is None else as_text(v) for v in values], field.type)
    try:
        return pyarrow.array(values, field.type)
    except (pyarrow.ArrowException, OverflowError):
        raise _TypeMismatch(field.name) from None


def _chunks(lines: Lines) -> Iterator[list[Line]]:
    rest = iter(lines())
    while some := list(islice(rest, _LINES_AT_ONCE)):
        yield some
