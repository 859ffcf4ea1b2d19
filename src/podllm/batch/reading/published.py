"""Data sets in the hub's layout, there or in a folder, streamed by the `datasets` library."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from podllm.batch.reading.columns import listed
from podllm.batch.reading.folders import choose_splits, file_digest
from podllm.batch.reading.media import Folder, Media
from podllm.batch.reading.parquet import ROWS_AT_ONCE, parquet_batches, read_records
from podllm.batch.reading.records import RowReader
from podllm.batch.reading.row import Row
from podllm.errors import InvalidRequest, PodllmError, ServerError
from podllm.fields.casts import show
from podllm.system.patching import replaced

HUB = "hf://"
_ADDRESS = re.compile(r"hf://datasets/([^/@]+/[^/@]+)(?:@([^/]+))?(?:/(.+?))?/?")
_CARD = re.compile(rb"\A\W*---.*?^configs:.*?^---", re.S | re.M)
_MOST_COLUMNS = 1000


def is_published(path: Path) -> bool:
    """Whether only the library can read this: Arrow files, or a folder whose card lists files."""
    if not path.is_dir():
        return path.suffix.lower() == ".arrow"
    card = path / "README.md"
    return _is_saved(path) or bool(card.is_file() and _CARD.match(card.read_bytes()))


def _is_saved(folder: Path) -> bool:
    in_one = (folder / "state.json").is_file() and any(folder.glob("*.arrow"))
    return in_one or (folder / "dataset_dict.json").is_file()


@dataclass(frozen=True)
class _Repository(Folder):
    """A data set's folder, or its commit on the hub. The library also finds files in archives."""

    def confine(self, path: str) -> str:
        member, mark, outer = path.rpartition("::")
        if self.root.startswith(HUB):
            inner = outer.removeprefix(self.root + "/")
            outer = f"{self.root}/{inner}"
            escapes = re.search(r"^/|^file:|://|(^|/)\.\.(/|$)", unquote(inner))
        else:
            outer, escapes = super().confine(outer), None
        if escapes or "::" in outer or (mark and not re.fullmatch(r"zip://[^:]*", member)):
            raise InvalidRequest(f"{show(path)} is not a path inside {self.root}.")
        return member + mark + outer

    def media(self, kind: str, path: str) -> Media:
        if "://" not in (address := self.confine(path)):
            return super().media(kind, path)
        return Media(kind, path.replace(self.root + "/", ""), partial(_fetch, address), 0)


class PublishedData:
    """It holds only names, since Ray sends it to another process."""

    def __init__(
        self, name: str, split: str | None, subset: str | None, commit: str | None
    ) -> None:
        self.name, self._split, self._subset = name, split, subset
        self.commit = None
        _library(name)
        if name.startswith(HUB):
            from podllm.models.hub import data_set_commit

            if not (address := _ADDRESS.fullmatch(name)):
                wanted = "hf://datasets/OWNER/NAME, with or without @REVISION and /FILES"
                raise InvalidRequest(f"{name} must have the form {wanted}.")
            self._path, revision, self._files = address.groups()
            self.commit = data_set_commit(self._path, commit or unquote(revision or "main"))
            self._path = f"hf://datasets/{self._path}"
            self._folder = _Repository(f"{self._path}@{self.commit}")
        else:
            path = Path(name)
            self._files = None if path.is_dir() else path.name
            self._path = str((path.parent if self._files else path).resolve())
            self._folder = _Repository(self._path)

    def digest(self) -> bytes:
        digest = hashlib.sha256(f"{self._folder.root} {self._files}".encode() * bool(self.commit))
        with self._explained():
            for _, _, files in [] if self.commit else self._open():
                for file in files:
                    digest.update(file_digest(Path(file.rpartition("::")[2])))
        return digest.digest()

    def rows(self, reader: RowReader) -> Iterator[Row]:
        reader = reader.within(self._folder)
        with self._explained():
            for split, data, files in self._open():
                is_json = data is not None and data.info.builder_name == "json"
                tables = (
                    _parquet(files)
                    if data is None
                    else data.with_format("arrow").iter(ROWS_AT_ONCE)
                )
                for number, row in read_records(_records(tables), reader, self.name, is_json):
                    row.place = f"{self.name}, {split}, row {number}"
                    yield row

    def _open(self) -> list[tuple[str, Any, list[str]]]:
        """Return each chosen split's name, its rows (None for plain Parquet), and its files."""
        datasets = _library(self.name)
        if not (self.commit or self._files) and _is_saved(Path(self._path)):
            self._check_subset([])
            self._check_saved(Path(self._path))
            saved = datasets.load_from_disk(self._path)
            splits = saved if isinstance(saved, dict) else {str(saved.split or "train"): saved}
            files = {k: [one["filename"] for one in v.cache_files] for k, v in splits.items()}
        else:
            resolve = partial(self._resolve, datasets.data_files.resolve_pattern)
            with replaced(datasets.data_files, "resolve_pattern", resolve):
                builder = self._builder(datasets)
            files = {str(name): list(some) for name, some in builder.config.data_files.items()}
            splits = None
        chosen = choose_splits(self.name, files, self._split)
        for file in (file for name in files for file in files[name]):
            self._folder.confine(file)
        if not splits:
            config = builder.config
            # The library decodes a Parquet file as fast as it can, and holds all that is unread.
            if builder.name == "parquet" and config.columns is None and config.filters is None:
                return [(name, None, files[name]) for name in chosen]
            splits = builder.as_streaming_dataset()
            for data in splits.values():
                data.info.features = None  # With them it would encode audio files, with torch.
        return [(name, splits[name], files[name]) for name in chosen]

    def _builder(self, datasets: Any) -> Any:
        where = {"path": self._path, "revision": self.commit, "data_files": self._files}
        try:
            builder = datasets.load_dataset_builder(name=self._subset, **where)
        except ValueError:
            self._check_subset(datasets.get_dataset_config_names(**where))
            raise
        builder.config.decode_num_threads = 0
        if builder.name == "csv":  # Or pandas would make 7 of "007", and nothing of "None".
            builder.config.keep_default_na, builder.config.na_values = False, [""]
            if not builder.config.features:
                builder.config.converters = dict.fromkeys(range(_MOST_COLUMNS), str)
        return builder

    def _check_subset(self, names: Collection[str]) -> None:
        if self._subset not in names and (self._subset or len(names) > 1):
            choice = "Choose one with --subset." if names else "Leave out --subset."
            raise InvalidRequest(f"{self.name} has the subsets {listed(names)}. {choice}")

    def _check_saved(self, folder: Path) -> None:
        """Check the paths that `save_to_disk` listed, before the library opens them."""
        index = folder / "dataset_dict.json"
        for split in json.loads(index.read_bytes())["splits"] if index.is_file() else [""]:
            state = Path(self._folder.confine(str(folder / split / "state.json")))
            for file in json.loads(state.read_bytes())["_data_files"]:
                self._folder.confine(str(folder / split / file["filename"]))

    def _resolve(
        self, resolve: Callable[..., Any], pattern: str, base_path: str, **more: Any
    ) -> Any:
        """Check a pattern of the card's, which the library would follow to any folder or host."""
        self._folder.confine(pattern if "://" in pattern else os.path.join(base_path, pattern))
        return resolve(pattern, base_path=base_path, **more)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except PodllmError:
            raise
        except Exception as error:  # The library passes on the errors of all that it uses.
            raise InvalidRequest(f"{self.name} cannot be read: {error}") from None


def _parquet(addresses: list[str]) -> Iterator[Any]:
    for address in addresses:
        if "://" in address:
            with _open_remote(address) as file:
                yield from parquet_batches(file)
        else:
            yield from parquet_batches(Path(address))


def _records(tables: Iterator[Any]) -> Iterator[dict[str, Any]]:
    """Yield the records with their media as it is stored. Decoding it would need torch."""
    from datasets import Features

    for table in tables:
        features = Features.from_arrow_schema(table.schema)
        as_json = Features({k: v for k, v in features.items() if "Json(" in repr(v)})
        for record in table.to_pylist():
            yield record | as_json.decode_example({name: record[name] for name in as_json})


def _fetch(address: str) -> bytes:
    try:
        with _open_remote(address) as file:
            return bytes(file.read())
    except (FileNotFoundError, KeyError):
        raise InvalidRequest(f"there is no file {address}.") from None
    except Exception as error:
        raise ServerError(f"{address} cannot be fetched: {error}") from None


def _open_remote(address: str) -> Any:
    return _library(address).utils.file_utils.xopen(address, "rb")


def _library(name: str) -> Any:
    try:
        import datasets
    except ImportError:
        raise InvalidRequest(f"Reading {name} needs datasets: install podllm[datasets].") from None
    # These two would call hosts other than the hub: a download counter and the data set viewer.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = datasets.config.USE_PARQUET_EXPORT = False
    datasets.config.TORCH_AVAILABLE = False  # Or it imports torch, only to offer a DataLoader.
    datasets.disable_progress_bars()
    return datasets
