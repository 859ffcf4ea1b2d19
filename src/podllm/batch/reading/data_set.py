"""Files, folders and published data sets, as one numbered run of rows."""

import hashlib
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count, groupby, islice
from pathlib import Path

from podllm.batch.reading.folders import EXTENSIONS, JSON, TABLES, file_digest, find_data
from podllm.batch.reading.json_files import read_json
from podllm.batch.reading.media import Folder, kind_of_file
from podllm.batch.reading.parquet import parquet_records, read_records
from podllm.batch.reading.published import HUB, PublishedData, is_published
from podllm.batch.reading.records import RowReader
from podllm.batch.reading.row import Row
from podllm.batch.reading.shapes import NO_INSTRUCTION
from podllm.batch.reading.sheets import sheet_lines
from podllm.batch.reading.tables import read_table
from podllm.batch.reading.template import as_text
from podllm.errors import InvalidRequest
from podllm.fields.casts import show
from podllm.fields.values import json_or_text
from podllm.system.text import format_of, read_lines, unreadable

_ROWS_BETWEEN_CHECKS = 64
_MOST_FILES_NOTED = 5
_BINARY = (".parquet", ".xlsx")
_ARCHIVE_MARKS = (b"\x1f\x8b", b"PK\x03\x04", b"PAR1", b"(\xb5/\xfd", b"\xd0\xcf\x11", b"%PDF-")


class DataFile:
    def __init__(self, path: Path, encoding: str | None, sheet: str | None = None) -> None:
        self.path = path
        self._location = path.absolute()  # A Ray worker reads from another working folder.
        self._extension = format_of(path)
        if self._extension not in (*EXTENSIONS, ""):
            raise InvalidRequest(f"{path}: the extension must be one of {', '.join(EXTENSIONS)}.")
        self._stamp = self._current_stamp()
        self._encoding, self._sheet = encoding or "utf-8", sheet
        is_text = self._extension not in _BINARY and self._extension == path.suffix.lower()
        with path.open("rb") as file:
            if is_text and file.read(8).startswith(_ARCHIVE_MARKS):
                advice = "Unpack it, or give it the extension of its format, such as .jsonl.gz."
                raise InvalidRequest(f"{path} is an archive or a document, not text. {advice}")

    def digest(self) -> bytes:
        return file_digest(self._location)

    def rows(self, reader: RowReader) -> Iterator[Row]:
        unit = "row" if self._extension in _BINARY else "line"
        numbered = self._read(reader.within(Folder(str(self._location.parent.resolve()))))
        has_instructions = False
        while True:
            try:
                some = list(islice(numbered, _ROWS_BETWEEN_CHECKS))
            finally:
                self._refuse_if_changed()
            if not some:
                return
            has_instructions |= any(row.column == "instruction" for _, row in some)
            for number, row in some:
                if has_instructions and row.column == "input":
                    row.problem = row.problem or NO_INSTRUCTION
                row.place = f"{self.path.name}, {unit} {number}"
                yield row

    def _read(self, reader: RowReader) -> Iterator[tuple[int, Row]]:
        path = self._location
        if self._extension in JSON:
            return read_json(path, self._encoding, reader)
        if self._extension in TABLES:
            return read_table(path, partial(read_lines, path, self._encoding), reader)
        if self._extension == ".xlsx":
            return read_table(path, partial(sheet_lines, path, self._sheet), reader)
        if self._extension == ".parquet":
            return read_records(parquet_records(path), reader, path)
        return self._read_texts(reader)

    def _read_texts(self, reader: RowReader) -> Iterator[tuple[int, Row]]:
        as_it_is = "line" in (reader.column, *reader.template_columns)
        for number, line in enumerate(read_lines(self._location, self._encoding), 1):
            if not as_it_is and line.startswith("{") and isinstance(json_or_text(line), dict):
                advice = (
                    "Rename the file to .jsonl or, to send each line as it is, use --column line."
                )
                raise unreadable(self.path, number, f"this line is a JSON object. {advice}")
            if (text := line.rstrip("\r\n")).strip():
                yield number, reader.from_json({"line": text} if as_it_is else text)

    def _current_stamp(self) -> tuple[int, int]:
        status = self._location.stat()
        return status.st_size, status.st_mtime_ns

    def _refuse_if_changed(self) -> None:
        if not self._location.exists() or self._current_stamp() != self._stamp:
            raise InvalidRequest(f"{self.path} changed while it was being read.")


class MediaFiles:
    """Pictures or recordings. Each is a row, with its path as the `id`."""

    def __init__(self, source: Path, paths: Iterable[Path]) -> None:
        """`source` is the folder of the files, or the one file itself."""
        folder, named = (source, None) if source.is_dir() else (source.parent, source.name)
        self._folder = Folder(str(folder.resolve()), named)
        self._names = [path.relative_to(folder).as_posix() for path in paths]
        self._id = named and source.as_posix()

    def digest(self) -> bytes:
        digest = hashlib.sha256()
        for name in self._names:
            with suppress(FileNotFoundError):  # A broken link fails as a row.
                digest.update(file_digest(Path(self._folder.root, name)))
        return digest.digest()

    def rows(self, reader: RowReader) -> Iterator[Row]:
        reader = reader.within(self._folder)
        for number, name in enumerate(self._names, 1):
            row = reader.from_table({"id": self._id or name, str(kind_of_file(name)): name})
            row.place = f"{Path(self._folder.root).name}, file {number}"
            yield row


@dataclass
class Survey:
    """What one reading of the whole data set found."""

    digest: str
    rows: int = 0
    example: Row | None = None
    """The first row that can be sent."""
    has_requests: bool = False
    media_bytes: int = 0
    notes: list[str] = field(default_factory=list)


class DataSet:
    def __init__(
        self,
        inputs: Path | Sequence[str],
        reader: RowReader | None = None,
        skip: Container[Path] = (),
        encoding: str | None = None,
        limit: int | None = None,
        *,
        split: str | None = None,
        subset: str | None = None,
        commit: str | None = None,
    ) -> None:
        """Find the files. `skip` holds the resolved paths of the batch's own, which are no data.

        `commit` is the one at which an earlier run read a data set on the hub.
        """
        names = [str(inputs)] if isinstance(inputs, Path) else inputs
        self._name = ", ".join(names)
        self._reader = reader or RowReader()
        self._limit = limit
        self.only: Container[int] | None = None
        """The indexes of the rows to give, where not all are wanted."""
        self.commit: str | None = None
        self._ignored: list[Path] = []
        self._files: list[DataFile | MediaFiles | PublishedData] = []
        for name in names:
            if name.startswith(HUB) and len(names) > 1:
                raise InvalidRequest(f"{name} must be the only input.")
            if name.startswith(HUB) or is_published(Path(name)):
                if encoding:
                    raise InvalidRequest(f"--encoding cannot go with {name}. Name its files.")
                self._files.append(published := PublishedData(name, split, subset, commit))
                self.commit = published.commit
            else:
                self._add(Path(name), skip, encoding, split, subset)

    def _add(
        self,
        path: Path,
        skip: Container[Path],
        encoding: str | None,
        split: str | None,
        sheet: str | None,
    ) -> None:
        if path.is_dir():
            paths, ignored = find_data(path, split, lambda one: _is_output(one, encoding))
            paths = [one for one in paths if one.resolve() not in skip]
            self._ignored += [one for one in ignored if one.resolve() not in skip]
        elif not path.is_file():
            cause = "is not a file. The input is read more than once"
            raise InvalidRequest(f"{path} {cause if path.exists() else 'does not exist'}.")
        elif split:
            raise InvalidRequest(f"--split chooses among a folder's files, and {path} is one file.")
        else:
            paths = [path]
        if sheet and any(format_of(one) != ".xlsx" for one in paths):
            raise InvalidRequest(f"{path} has no subsets and no sheets. Leave out --subset.")
        if paths and kind_of_file(paths[0].name):
            self._files.append(MediaFiles(path, paths))
        else:
            self._files += [DataFile(one, encoding, sheet) for one in paths]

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
        noted, more = self._ignored[:_MOST_FILES_NOTED], self._ignored[_MOST_FILES_NOTED:]
        survey.notes += [f"{path} is not a data file, and is left out." for path in noted]
        survey.notes += [f"Further files that are left out: {len(more):,}."] if more else []
        custom_ids: set[str] = set()
        for _file_name, rows in groupby(self.rows(), lambda row: row.place.rpartition(",")[0]):
            self._survey_file(rows, survey, custom_ids)
        if not survey.rows:
            raise InvalidRequest(" ".join([f"{self._name} holds no rows.", *survey.notes]))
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
            survey.media_bytes += row.media_bytes
            for kind, note in _notes(row, custom_ids):
                notes.setdefault(kind, f"{row.place}: {note}")
        survey.rows += good + bad
        # A few chosen rows say nothing about how the file is read.
        if not good and self.only is None:
            raise InvalidRequest(first_problem)
        survey.notes += notes.values()
        if bad:
            survey.notes.append(f"Rows that will get an error: {bad:,}. {first_problem}")


def _is_output(path: Path, encoding: str | None) -> bool:
    """Whether an earlier batch wrote this file."""
    if path.suffix.lower() in (*JSON, ".csv", ".parquet"):
        with suppress(InvalidRequest, StopIteration):
            return next(DataFile(path, encoding).rows(RowReader())).is_result
    return False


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
