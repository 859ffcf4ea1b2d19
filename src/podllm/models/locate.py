"""Finds each wanted repository: in a folder, in a cache, or on the hub."""

import logging
import os
import re
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from podllm.config.findings import Findings
from podllm.config.settings import RUNPOD_VOLUME, Settings
from podllm.errors import StartupError
from podllm.fields.values import is_on, read_path
from podllm.models import cache, checksums, files, storage
from podllm.models.refs import ModelRef, Role
from podllm.models.shape import CannotSize

if TYPE_CHECKING:
    from podllm.models.transfer import Transfer

log = logging.getLogger(__name__)

_HUB_CACHE = "huggingface-cache/hub"
_GGUF_NAME = re.compile(r".*\.gguf|[\w.-]+/[\w.-]+:(UD-)?(I?Q\d|B?F16|F32)\w*", re.IGNORECASE)
# A path that only the workers have, a bucket, or one GGUF file of a repository.
_CANNOT_BE_SIZED = re.compile(r"(/|s3://|gs://|az://).*|.*\.gguf|[\w.-]+/[\w.-]+:\w.*")
_AT_ONCE = 8


@dataclass(frozen=True)
class CacheDirs:
    """Where copies are looked for and saved, and how far a copy is trusted."""

    searched: Sequence[Path]
    targets: Sequence[Path]
    """Where a download may go, best first."""
    refresh: bool = False
    """Ask the hub whether a cached branch has moved."""
    verify: bool = False
    """Hash cached weights."""
    patience: float = Settings.model_fields["startup_timeout"].default
    """Seconds for which a busy hub is waited for."""

    @classmethod
    def of(cls, settings: Settings, download_dir: str | None) -> Self:
        from huggingface_hub import constants

        base = _paths(settings.model_base_path)
        volume = [path / _HUB_CACHE for path in base]
        chosen, usual = _paths(download_dir), Path(constants.HF_HUB_CACHE)
        first = _paths(settings.baked_model_path, f"{RUNPOD_VOLUME}/{_HUB_CACHE}")
        searched, targets = [*first, *volume, *base, *chosen, usual], [*chosen, *volume, usual]
        return cls(searched, targets, settings.refresh_model, patience=settings.startup_timeout)


@dataclass
class ResolvedModel:
    """A `ModelRef` that has been found."""

    ref: ModelRef
    folder: Path | None
    """None where vLLM fetches it by itself: from object storage, from ModelScope, or as GGUF."""
    weights: dict[str, int] = field(default_factory=dict)
    """The size of each file."""
    config: dict[str, Any] = field(default_factory=dict)
    """Its config.json. Empty for what has none, such as an adapter."""
    pending: list["Transfer"] = field(default_factory=list)
    """The weights that are still on the hub. All else is in `folder`."""
    is_gguf: bool = False
    warning: str | None = None
    commit: str | None = None
    """Known for all that came from the hub."""

    @property
    def path(self) -> str:
        return str(self.folder or self.ref.name)

    @property
    def weights_bytes(self) -> int:
        return sum(self.weights.values())


def locate_all(refs: Sequence[ModelRef], caches: CacheDirs) -> list[ResolvedModel | StartupError]:
    """Find each, and fetch all but its weights. It uses threads, so a start calls it in a child."""

    def attempt(one: ModelRef) -> ResolvedModel | StartupError:
        try:
            return _locate(one, caches)
        except StartupError as error:
            return error

    def with_verifier(one: ModelRef) -> list[ResolvedModel | StartupError]:
        """Find one. A speculators checkpoint becomes the draft of the model that it names."""
        found = attempt(one)
        if isinstance(found, StartupError) or one.role is not Role.MODEL:
            return [found]
        if not (verifier := files.verifier_of(found.folder)):
            return [found]
        if drafts := [ref.source for ref in refs if ref.role is Role.DRAFT]:
            return [StartupError(f"{one} is itself a draft model. Unset {drafts[0]}.")]
        served = replace(one, name=verifier, source=f"the verifier of {one.source}", revision=None)
        return [attempt(served), replace(found, ref=replace(one, role=Role.DRAFT))]

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        return [found for outcomes in pool.map(with_verifier, refs) for found in outcomes]


def keep_found(
    outcomes: list[ResolvedModel | StartupError], findings: Findings
) -> list[ResolvedModel]:
    for outcome in outcomes:
        if isinstance(outcome, StartupError):
            findings.add(outcome)
            continue
        if outcome.warning:
            findings.warn(outcome.warning)
        if outcome.commit:
            log.info("%s is at commit %s, in %s.", outcome.ref, outcome.commit, outcome.folder)
    return [outcome for outcome in outcomes if isinstance(outcome, ResolvedModel)]


def locate_metadata(ref: ModelRef, caches: CacheDirs) -> ResolvedModel:
    """Find only its `config` and the sizes of its `weights`, and leave nothing on the disk."""
    ref = replace(ref, needs_tokenizer=False)
    if os.path.isdir(folder := read_path(ref.name)):
        found = _in_folder(ref, folder)
    elif _CANNOT_BE_SIZED.fullmatch(ref.name):
        raise CannotSize(f"{ref} is neither a folder here nor a hub id, so it cannot be sized.")
    else:
        with tempfile.TemporaryDirectory() as scratch:
            discarded = replace(caches, targets=[Path(scratch)])
            found = _in_caches(ref, caches) or _on_hub(ref, discarded, files.configs_and_indexes)
    if found.is_gguf:
        raise CannotSize(f"{ref} is in the GGUF format, which cannot be sized.")
    return found


def _locate(ref: ModelRef, caches: CacheDirs) -> ResolvedModel:
    path = read_path(ref.name)
    if os.path.isdir(path):
        return _in_folder(ref, path.absolute(), files.is_whole)
    if ref.name.startswith(("/", ".", "~")) and not os.path.exists(path):
        raise StartupError(
            f"{ref} does not exist. Check the path, and that its volume is attached: "
            f"a serverless worker sees a network volume at {RUNPOD_VOLUME}, not at /workspace."
        )
    if _GGUF_NAME.fullmatch(ref.name):
        return ResolvedModel(ref, None, is_gguf=True)
    if os.path.exists(path):
        raise StartupError(f"{ref} is a file. Name the folder that holds it.")
    if is_on(os.environ, "VLLM_USE_MODELSCOPE") or re.match(r"(s3|gs|az)://", ref.name):
        return ResolvedModel(ref, None)
    if not (cached := _in_caches(ref, caches)):
        return _on_hub(ref, caches)
    is_pinned = str(cached.commit).startswith(ref.hub_revision)
    return _refreshed(cached, caches) if caches.refresh and not is_pinned else cached


def _in_caches(ref: ModelRef, caches: CacheDirs, commit: str | None = None) -> ResolvedModel | None:
    wanted = replace(ref, revision=commit) if commit else ref
    for place in caches.searched:
        if snapshot := cache.find_whole_copy(place, wanted, caches.verify):
            return replace(_in_folder(ref, snapshot.absolute()), commit=snapshot.name)
    return None


def _refreshed(cached: ResolvedModel, caches: CacheDirs) -> ResolvedModel:
    from podllm.models import hub

    ref = cached.ref
    try:
        commit, _ = hub.list_files(ref, patience=0)
        if commit == cached.commit:
            return cached
        if not (newer := _in_caches(ref, caches, commit)):
            return _on_hub(ref, caches)
    except StartupError as error:
        cached.warning = f"REFRESH_MODEL had no effect, so the cached copy is used. {error.message}"
        return cached
    with suppress(OSError):  # A read-only cache.
        cache.write_ref(Path(newer.path), ref)
    return newer


def _in_folder(
    ref: ModelRef, folder: Path, is_whole: Callable[[Path], bool] = Path.is_file
) -> ResolvedModel:
    names = files.list_folder(folder)
    weights = files.weight_files(ref, names, folder)
    if not _is_loadable(ref, names, weights):
        return ResolvedModel(ref, None, is_gguf=True)
    _require_tokenizer(ref, names, folder)
    if broken := [name for name in weights if not is_whole(folder / name)]:
        raise StartupError(
            f"{ref} is incomplete: {', '.join(broken[:3])} is missing or cut short. "
            "Copy it again; a git clone needs `git lfs pull`."
        )
    sizes = {name: (folder / name).stat().st_size for name in weights}
    return ResolvedModel(ref, folder, sizes, _read_config(ref, folder))


def _read_config(ref: ModelRef, folder: Path) -> dict[str, Any]:
    try:
        return {} if ref.role is Role.TOKENIZER else files.read_config(folder)
    except (OSError, ValueError) as error:
        raise StartupError(f"{ref} has a configuration that cannot be read: {error}.") from None


def _is_loadable(ref: ModelRef, names: list[str], weights: list[str]) -> bool:
    """Raise where a needed file is absent. Return False for GGUF, which a plugin loads."""
    if not weights and files.needs_weights(ref) and any(n.endswith(".gguf") for n in names):
        return False
    if config := files.missing_config(ref, names):
        is_adapter = ref.role is Role.MODEL and "adapter_config.json" in names
        raise StartupError(
            f"{ref} is a LoRA adapter. Name its base model there, and it in LORA_MODULES."
            if is_adapter
            else f"{ref} has no {config}. Name the folder or repository that holds one."
        )
    if not weights and files.needs_weights(ref):
        raise StartupError(
            f"{ref} has no weights that LOAD_FORMAT={ref.load_format} can read. "
            "Use a copy with .safetensors files, or change LOAD_FORMAT."
        )
    return True


def _require_tokenizer(ref: ModelRef, names: list[str], folder: Path) -> None:
    # A tokenizer made of code alone has only its configuration.
    has_one = "tokenizer_config.json" in names or files.has_tokenizer(names)
    if ref.needs_tokenizer and not has_one and not files.verifier_of(folder):
        raise StartupError(f"{ref} has no tokenizer. Set TOKENIZER to one that fits it.")


def _on_hub(
    ref: ModelRef, caches: CacheDirs, select: Callable[[list[str]], list[str]] = files.small_files
) -> ResolvedModel:
    """Fetch the files that `select` picks, and leave the weights pending."""
    # Imported here, so that a start from a cached copy never loads the hub's client.
    from podllm.models import hub
    from podllm.models.transfer import Transfer, disk_error

    commit, names = hub.list_files(ref, caches.patience)
    if not _is_loadable(ref, names, candidates := files.weight_files(ref, names, None)):
        return ResolvedModel(ref, None, is_gguf=True)
    small = select(names)
    offered = [name for name in candidates if name in names]

    def describe(names: list[str]) -> dict[str, hub.RemoteFile]:
        return {file.name: file for file in hub.describe_files(ref, commit, names, caches.patience)}

    remote = describe(small + offered)

    def snapshot_in(target: Path) -> Path:
        return cache.repository_folder(target.absolute(), ref) / "snapshots" / commit

    def has_room(target: Path) -> bool:
        here = sum(Transfer(ref, f, snapshot_in(target)).bytes_here() for f in remote.values())
        return sum(file.size for file in remote.values()) - here < storage.free_bytes(target)

    writable = (target for target in caches.targets if storage.is_writable(target))
    target = next(filter(has_room, writable), None)
    target = target or next(filter(storage.is_writable, caches.targets), caches.targets[0])
    snapshot = snapshot_in(target)

    def transfers(names: list[str]) -> list[Transfer]:
        return [Transfer(ref, remote[name], snapshot, caches.patience) for name in names]

    try:
        checksums.write_listing(snapshot, files.companions(names))
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            list(pool.map(Transfer.run, transfers(small)))
        cache.write_ref(snapshot, ref, move=not files.needs_weights(ref))
    except OSError as error:
        raise disk_error(error, ref, snapshot) from None

    _require_tokenizer(ref, names, snapshot)
    weights = files.weight_files(ref, names, snapshot)
    if absent := [name for name in weights if name not in names]:
        raise StartupError(f"{ref} lacks {absent[0]} on the hub. Choose another revision.")
    remote |= describe([name for name in weights if name not in remote])
    sizes = {name: remote[name].size for name in weights}
    config = _read_config(ref, snapshot)
    resolved = ResolvedModel(ref, snapshot, sizes, config, transfers(weights), commit=commit)
    if target != caches.targets[0]:
        resolved.warning = (
            f"{caches.targets[0]} is read-only or too full, so downloads go to {target} and may "
            "be repeated at each start. Make room, or set MODEL_BASE_PATH."
        )
    return resolved


def _paths(*names: str | None) -> list[Path]:
    return [read_path(name) for name in names if name]
