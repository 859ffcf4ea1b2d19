"""Caches in the hub's layout: `models--org--name/{blobs,refs,snapshots}`."""

import json
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from podllm.models import checksums, files, storage
from podllm.models.refs import ModelRef

_COMMIT = re.compile(r"[0-9a-f]{7,40}")
_HASHED_AT_ONCE = 8


def repository_folder(cache: Path, ref: ModelRef) -> Path:
    return cache / f"models--{ref.repository.replace('/', '--')}"


def find_whole_copy(cache: Path, ref: ModelRef, verify: bool = False) -> Path | None:
    """Find a complete, undamaged snapshot of `ref`. With `verify`, its weights are hashed too."""
    name = repository_folder(cache, ref).name
    try:
        # RunPod's model cache lower-cases its folders.
        spellings = [path for path in cache.iterdir() if path.name.lower() == name.lower()]
        snapshots = (path for folder in spellings for path in _snapshots(folder, ref.hub_revision))
        return next((path for path in snapshots if _is_whole(path, ref, verify)), None)
    except OSError:
        return None


def _snapshots(folder: Path, ref: str) -> Iterator[Path]:
    if (folder / "refs" / ref).is_file():
        yield folder / "snapshots" / (folder / "refs" / ref).read_text().strip()
    elif _COMMIT.fullmatch(ref):
        yield from folder.glob(f"snapshots/{ref}*")
    elif ref == "main" and not any(folder.glob("refs/*")):
        # A cache that was copied without its refs: take the newest snapshot for main.
        yield from sorted(folder.glob("snapshots/*"), key=os.path.getmtime, reverse=True)


def _is_whole(snapshot: Path, ref: ModelRef, verify: bool) -> bool:
    present = files.list_folder(snapshot)
    names = {*present, *_upstream_names(snapshot), *checksums.read_listing(snapshot)}
    small, weights = files.small_files(names), files.weight_files(ref, names, snapshot)
    cut_short = [name for name in weights if not files.is_whole(snapshot / name)]

    def is_intact(name: str) -> bool:
        return checksums.is_intact(snapshot, name, thorough=verify or name in cut_short)

    # Every file is looked at, so that a download knows all that it must fetch again.
    with ThreadPoolExecutor(_HASHED_AT_ONCE) as pool:
        intact = list(pool.map(is_intact, small + weights))
    has_tokenizer = files.has_tokenizer(present) or bool(files.verifier_of(snapshot))
    return (
        all(intact)
        and not cut_short
        and not files.missing_config(ref, present)
        and (has_tokenizer or not ref.needs_tokenizer)
        and (bool(weights) or not files.needs_weights(ref))
    )


def _upstream_names(snapshot: Path) -> list[str]:
    """The top of the repository's listing, where the hub's own client has left one."""
    try:
        tree = json.loads((snapshot.parents[1] / "trees" / f"{snapshot.name}.json").read_bytes())
        return [name for name in tree["files"] if re.match(r"[\w.]*(config|template)\.", name)]
    except (OSError, ValueError, KeyError):
        return []


def write_ref(snapshot: Path, ref: ModelRef, *, move: bool = True) -> None:
    """Point `ref`'s revision at this snapshot. Without `move`, only if it points nowhere yet."""
    path = snapshot.parents[1] / "refs" / ref.hub_revision
    if not path.is_file() or (move and path.read_text().strip() != snapshot.name):
        storage.write_text(path, snapshot.name, snapshot.parents[1])
