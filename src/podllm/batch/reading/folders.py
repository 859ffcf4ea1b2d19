"""Which files of a folder are its data."""

import hashlib
import os
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from podllm.batch.reading.columns import listed
from podllm.batch.reading.media import kind_of_file
from podllm.errors import InvalidRequest
from podllm.system.text import format_of

JSON = (".jsonl", ".ndjson", ".json")
TABLES = (".csv", ".tsv", ".tab")
PLAIN = (".txt", ".text")
EXTENSIONS = (*JSON, *TABLES, ".parquet", ".xlsx", *PLAIN)

_NOT_DATA = re.compile(
    r"(read_?me|licen[cs]e|copying|notice|citation|changelog|authors|requirements)\b.*\.txt"
    r"|dataset_infos?\.json",
    re.I,
)
_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}")
_SPLIT = re.compile(
    r"(?<![a-z])(train(?:ing)?|valid(?:ation)?|val|dev|test(?:ing)?|eval(?:uation)?)(?![a-z])", re.I
)


def find_data(
    folder: Path, split: str | None, is_output: Callable[[Path], bool]
) -> tuple[list[Path], list[Path]]:
    """Return a folder's data files, in order of name, and what is left out.

    They are the first of these that it has: tables and texts, those in its subfolders, pictures
    and recordings at any depth, and the outputs of earlier batches.
    """
    entries = [entry for entry in sorted(folder.iterdir()) if _is_visible(entry.name)]
    outputs = [entry for entry in entries if _is_data(entry) and is_output(entry)]
    files = [entry for entry in entries if _is_data(entry) and entry not in outputs]
    below = entries if files else list(_walk(folder))
    files = files or [path for path in below if _is_data(path) and not is_output(path)]
    media = [path for path in below if kind_of_file(path.name)]
    if files and len(media) >= len(files) and all(format_of(path) in PLAIN for path in files):
        raise InvalidRequest(
            f"{folder} holds both texts and media. Name the files that are its rows, such as "
            f"{media[0].parent}/*{media[0].suffix} or {files[0].parent}/*{files[0].suffix}."
        )
    files = files or media or outputs
    left_out = sorted({*below} - {*files, *media})
    splits = {path: _split_of(path.relative_to(folder)) for path in files}
    if split or len({*splits.values()} - {None}) > 1:
        chosen = choose_splits(str(folder), {name for name in splits.values() if name}, split)
        left_out += [path for path in files if not splits[path]]
        files = [path for name in chosen for path in files if splits[path] == name]
    return files, left_out


def choose_splits(source: str, names: Collection[str], split: str | None) -> list[str]:
    chosen = split.split("+") if split else list(names)
    if not {*chosen} <= {*names} or (not split and len(names) > 1):
        choice = "Choose one with --split, or join several with +."
        advice = choice if names else "Leave out --split."
        raise InvalidRequest(f"{source} has the splits {listed(sorted(names))}. {advice}")
    return chosen


def file_digest(path: Path) -> bytes:
    """Identify a file for a resume. Media counts by name and size, since it is read only once."""
    if kind_of_file(path.name):
        return hashlib.sha256(os.fsencode(f"{path.name} {path.stat().st_size}")).digest()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _is_visible(name: str) -> bool:
    return not name.startswith((".", "~$", "__MACOSX"))


def _is_data(path: Path) -> bool:
    return format_of(path) in EXTENSIONS and not _NOT_DATA.fullmatch(path.name) and path.is_file()


def _walk(folder: Path) -> Iterator[Path]:
    for entry in sorted(folder.iterdir()):
        if _is_visible(entry.name):
            yield from _walk(entry) if entry.is_dir() and not entry.is_symlink() else [entry]


def _split_of(path: Path) -> str | None:
    # A picture's own name says what it shows, which may be a train.
    named = str(path.parent if kind_of_file(path.name) else path)
    match = _SHARD.match(path.name) or _SPLIT.search(named)
    return match[1] if match else None
