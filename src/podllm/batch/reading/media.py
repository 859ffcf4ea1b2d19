"""Pictures and recordings in a row's cells: as bytes, base64, a URL or a path."""

import base64
import hashlib
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from podllm.batch.reading.columns import folded
from podllm.client.media import media_type
from podllm.errors import InvalidRequest
from podllm.fields.casts import show

_EXTENSIONS = {
    "image": "png|jpe?g|webp|gif|bmp|tiff?|avif|heic",
    "audio": "wav|mp3|flac|ogg|oga|opus|m4a",
    "video": "mp4|webm|mov|mkv",
}
_NAMES = {"image": "image|img|picture|photo", "audio": "audio|recording", "video": "video"}
_FILE = re.compile(rf"\.(?:{'|'.join(f'(?P<{k}>{v})' for k, v in _EXTENSIONS.items())})$", re.I)
_BASE64 = re.compile(r"(?:data:[^,]{1,100};base64,)?(?=([A-Za-z0-9+/]{64}))")
_SNAPSHOT = re.compile(r"((.*)/datasets--[^/]+)/snapshots/")
_LONGEST_PATH = 1024


@dataclass(frozen=True)
class Media:
    """Stands in a row's fields until the row is sent."""

    kind: str
    name: str | None
    source: bytes | Callable[[], bytes]
    size: int
    part: dict[str, Any] | None = None
    """The part of a message that holds it, where that is to be sent as it was written."""

    def read(self) -> bytes:
        return self.source() if callable(self.source) else self.source

    def describe(self) -> dict[str, str]:
        """Return what a result holds in its place."""
        if self.name:
            return {"type": self.kind, "path": self.name}
        return {"type": self.kind, "sha256": hashlib.sha256(self.read()).hexdigest()}


@dataclass(frozen=True)
class Folder:
    """Where a data file's paths lead. They reach nothing outside it."""

    root: str
    named: str | None = None
    """A file that the user named, which may be a link to anywhere."""

    def confine(self, path: str) -> str:
        given = os.path.join(self.root, path.replace("\\", "/"))
        real = Path(os.path.realpath(given))
        inside = real.is_relative_to(self.root) or path == self.named
        if not inside and (snapshot := _SNAPSHOT.match(self.root)):
            # In the hub's cache each file is a link to its data set's blobs, or the cache's.
            is_blob = any(real.is_relative_to(f"{one}/blobs") for one in snapshot.groups())
            inside = is_blob and Path(os.path.normpath(given)).is_relative_to(self.root)
        if not inside or re.match(r"file:|\w+://", path):
            raise InvalidRequest(f"{show(path)} is not a path inside {self.root}.")
        return str(real)

    def media(self, kind: str, path: str) -> Media:
        if not os.path.isfile(real := self.confine(path)):
            raise InvalidRequest(f"there is no file {show(path)} in {self.root}.")
        name = path.removeprefix(self.root + os.sep)
        return Media(kind, name, Path(real).read_bytes, os.path.getsize(real))


def kind_of_file(path: str) -> str | None:
    match = _FILE.search(path[-6:])
    return match and match.lastgroup


@lru_cache(1024)
def kind_of_column(column: str) -> str | None:
    form = r"({})s?(_?(\d+|path|file|file_?name|url|bytes|base64)s?)?"
    names = _NAMES.items()
    return next((k for k, v in names if re.fullmatch(form.format(v), folded(column))), None)


def is_media_column(column: str, cell: Any = None) -> bool:
    """Whether a column is there to hold a row's media, and does not just mention a file."""
    first = cell[0] if isinstance(cell, list) and cell else cell
    is_named = kind_of_column(column) or folded(column) in ("file_name", "file_names")
    return bool(is_named) or _is_stored(first) or isinstance(first, bytes)


def kind_of_cell(column: str, cell: Any, folder: Folder) -> str | None:
    """Say whether a cell is an image, audio or a video, or a list of them."""
    if isinstance(cell, list):
        return kind_of_cell(column, cell[0], folder) if cell else None
    named = kind_of_column(column)
    if data := _inline(cell):
        return named or _kind_of_bytes(data) or ("image" if _is_stored(cell) else None)
    path = cell.get("path") if _is_stored(cell) else cell
    if not isinstance(path, str) or not 0 < len(path) <= _LONGEST_PATH or not path.isprintable():
        return None
    kind = kind_of_file(path.partition("::")[0].partition("?")[0].strip())
    # A sentence may end with a file's name, and a column named image may describe one.
    if " " in path.strip() and not (kind and (named or _is_stored(cell) or _exists(folder, path))):
        return None
    return named or kind if path.strip() else None


def read_cell(column: str, cell: Any, folder: Folder) -> list[Any]:
    """Return a cell's media, as parts of a message. Any other cell has none."""
    if not (kind := kind_of_cell(column, cell, folder)):
        return []
    return [_part(kind, one, folder) for one in (cell if isinstance(cell, list) else [cell]) if one]


def read_part(part: Any, folder: Folder) -> Any:
    """Resolve a part of a message that holds media, or a path to it. Any other passes unchanged."""
    name = str(part.get("type")) if isinstance(part, dict) else ""
    if (kind := name.removeprefix("input_").removesuffix("_url")) not in _EXTENSIONS:
        return part
    given = part.get(name) or part.get("path") or part.get("url")
    if isinstance(given, dict) and not _is_stored(given):
        given = given.get("url") or given.get("data")
    if not given or (name.endswith("_url") and str(given).startswith(("http://", "https://"))):
        return part
    is_url = name.endswith("_url") and str(given).startswith("data:")
    if is_url or (name == "input_audio" and _BASE64.match(str(given))):
        return Media(kind, None, _inline(given) or given.encode(), len(given), part)
    return _part(kind, given, folder)


def replace_media(value: Any, change: Callable[[Media], Any]) -> Any:
    if isinstance(value, list):
        return [replace_media(item, change) for item in value]
    if isinstance(value, dict):
        return {name: replace_media(item, change) for name, item in value.items()}
    return change(value) if isinstance(value, Media) else value


def without_media(cell: Any) -> Any:
    """Return a cell as a result's metadata holds it."""
    if isinstance(cell, list):
        return [without_media(item) for item in cell]
    if (data := _inline(cell)) and ((kind := _kind_of_bytes(data)) or _is_stored(cell)):
        name = cell.get("path") if _is_stored(cell) else None
        return Media(kind or "file", name, data, len(data)).describe()
    if isinstance(cell, dict):
        return {name: without_media(item) for name, item in cell.items()}
    return base64.b64encode(cell).decode() if isinstance(cell, bytes) else cell


def _part(kind: str, cell: Any, folder: Folder) -> Any:
    path = cell.get("path") if _is_stored(cell) else cell
    if data := _inline(cell):
        return Media(kind, path if _is_stored(cell) else None, data, len(data))
    if not isinstance(path, str) or not path.isprintable() or len(path) > _LONGEST_PATH:
        raise InvalidRequest(f"{show(without_media(cell))} is not a path, a URL or {kind} data.")
    if path.startswith(("http://", "https://")):  # The worker fetches it, within its own limits.
        return {"type": f"{kind}_url", f"{kind}_url": {"url": path}}
    return folder.media(kind, path.strip())


def _is_stored(cell: Any) -> bool:
    """Whether the cell has the form in which `datasets` stores media."""
    return isinstance(cell, dict) and cell.keys() == {"bytes", "path"}


def _inline(cell: Any) -> bytes | None:
    if _is_stored(cell):
        cell = cell["bytes"]
    if isinstance(cell, str) and (match := _BASE64.match(cell)):
        with suppress(ValueError):
            if match[0] or media_type(base64.b64decode(match[1])):
                return base64.b64decode(cell[match.end() :])
    return cell if isinstance(cell, bytes) else None


def _kind_of_bytes(data: bytes) -> str | None:
    # A short value is more likely a hash or a key that begins like a recording.
    return (media_type(data) or "").partition("/")[0] or None if len(data) > 32 else None


def _exists(folder: Folder, path: str) -> bool:
    return os.path.isfile(os.path.join(folder.root, path))
