"""A file, or a folder of them, as one numbered run of rows."""

import hashlib
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count, groupby, islice
from pathlib import Path

from podllm.batch.reading.json_files import read_json
from podllm.batch.reading.parquet import read_parquet
from podllm.batch.reading.records import Row, RowReader
from podllm.batch.reading.tables import read_table
from podllm.batch.reading.template import as_text
from podllm.errors import InvalidRequest
from podllm.fields.casts import show
from podllm.system.text import read_lines

_JSON = (".jsonl", ".ndjson", ".json")
_TABLES = (".csv", ".tsv", ".tab")
_PLAIN = (".txt", ".text")
_EXTENSIONS = (*_JSON, *_TABLES, ".parquet", *_PLAIN)
_ROWS_BETWEEN_CHECKS = 64
_ARCHIVE_MARKS = (b"\x1f\x8b", b"PK\x03\x04", b"PAR1", b"(\xb5/\xfd", b"\xd0\xcf\x11", b"%PDF-")


class DataFile:
    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path = path
        self._location = path.resolve()  # A Ray worker reads from another working folder.
        self._extension = path.suffix.lower()
        if self._extension not in (*_EXTENSIONS, ""):
            raise InvalidRequest(f"{path}: the extension must be one of {', '.join(_EXTENSIONS)}.")
        self._stamp = self._current_stamp()
        self._encoding = encoding or "utf-8"
        with path.open("rb") as file:
            if self._extension != ".parquet" and file.read(8).startswith(_ARCHIVE_MARKS):
                advice = "Unpack it, or save it as CSV."
                raise InvalidRequest(f"{path} is an archive or a document, not text. {advice}")

    def digest(self) -> bytes:
        with self._location.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()

    def rows(self, reader: RowReader) -> Iterator[Row]:
        unit = "row" if self._extension == ".parquet" else "line"
        numbered = self._read(reader)
        while True:
            try:
                some = list(islice(numbered, _ROWS_BETWEEN_CHECKS))
            finally:
                self._refuse_if_changed()
            if not some:
                return
            for number, row in some:
                row.place = f"{self.path.name}, {unit} {number}"
                yield row

    def _read(self, reader: RowReader) -> Iterator[tuple[int, Row]]:
        if self._extension in _JSON:
            yield from read_json(self._location, self._encoding, reader)
        elif self._extension in _TABLES:
            yield from read_table(self._location, self._encoding, reader)
        elif self._extension == ".parquet":
            yield from read_parquet(self._location, reader)
        else:
            for number, line in enumerate(read_lines(self._location, self._encoding), 1):
                if line.strip():
                    yield number, reader.from_json(line.rstrip("\r\n"))

    def _current_stamp(self) -> tuple[int, int]:
        status = self._location.stat()
        return status.st_size, status.st_mtime_ns

    def _refuse_if_changed(self) -> None:
        if not self._location.exists() or self._current_stamp() != self._stamp:
            raise InvalidRequest(f"{self.path} changed while it was being read.")


@dataclass
class Survey:
    """What one reading of the whole data set found."""

    digest: str
    rows: int = 0
    example: Row | None = None
    """The first row that can be sent."""
    has_requests: bool = False
    notes: list[str] = field(default_factory=list)


class DataSet:
    def __init__(
        self,
        path: Path,
        reader: RowReader | None = None,
        skip: Container[Path] = (),
        encoding: str | None = None,
        limit: int | None = None,
    ) -> None:
        """Find the files. `skip` holds the resolved paths of the batch's own, which are no data."""
        self._path = path
        self._reader = reader or RowReader()
        self._limit = limit
        self.only: Container[int] | None = None
        """The indexes of the rows to give, where not all are wanted."""
        self._ignored: list[Path] = []
        if path.is_dir():
            entries = [entry for entry in sorted(path.iterdir()) if entry.resolve() not in skip]
            entries = [entry for entry in entries if not entry.name.startswith((".", "~$"))]
            paths = [e for e in entries if e.suffix.lower() in _EXTENSIONS and not e.is_dir()]
            self._ignored = [entry for entry in entries if entry not in paths]
        elif path.is_file():
            paths = [path]
        elif path.exists():
            raise InvalidRequest(f"{path} is not a file. The input is read more than once.")
        else:
            raise InvalidRequest(f"{path} does not exist.")
        self._files = [DataFile(path, encoding) for path in paths]

    def rows(self) -> Iterator[Row]:
        rows = (row for file in self._files for row in file.rows(self._reader))
        positions = count()
        for index, row in enumerate(islice(rows, self._limit)):
            if self.only is None or index in self.only:
                row.index, row.position = index, next(positions)
                yield row

    def survey(self) -> Survey:
        """Read everything once, so that a fault on the last line costs no model load."""
        digests = b"".join(file.digest() for file in self._files)
        survey = Survey(hashlib.sha256(digests).hexdigest())
        survey.notes += [f"{path} is not a data file, and is left out." for path in self._ignored]
        custom_ids: set[str] = set()
        for _file_name, rows in groupby(self.rows(), lambda row: row.place.rpartition(",")[0]):
            self._survey_file(rows, survey, custom_ids)
        if not survey.rows:
            raise InvalidRequest(" ".join([f"{self._path} holds no rows.", *survey.notes]))
        return survey

    def _survey_file(self, rows: Iterable[Row], survey: Survey, custom_ids: set[str]) -> None:
        good, bad, first_problem = 0, 0, ""
        notes: dict[str, str] = {}
        for row in rows:
            if row.is_ambiguous:
                raise InvalidRequest(f"{row.place}: {row.problem}")
            if row.problem:
                bad += 1
                first_problem = first_problem or f"{row.place}: {row.problem}"
            else:
                good += 1
                survey.example = survey.example or row
            survey.has_requests |= row.is_request
            for kind, note in _notes(row, custom_ids):
                notes.setdefault(kind, f"{row.place}: {note}")
        survey.rows += good + bad
        # A few chosen rows say nothing about how the file is read.
        if not good and self.only is None:
            raise InvalidRequest(first_problem)
        survey.notes += notes.values()
        if bad:
            survey.notes.append(f"Rows that will get an error: {bad:,}. {first_problem}")


def _notes(row: Row, custom_ids: set[str]) -> Iterator[tuple[str, str]]:
    """Yield a row's warnings, each with its kind. Only a file's first of a kind is shown."""
    if row.note:
        yield "own", row.note
    if isinstance(row.input, str) and row.input.endswith(" "):
        yield "space", "the prompt ends with a space. Such spaces are kept, and change the answers."
    if row.is_request:
        if (custom_id := as_text(row.id)) in custom_ids:
            yield "id", f"the custom_id {show(row.id)} is used again, so results will share it."
        custom_ids.add(custom_id)
