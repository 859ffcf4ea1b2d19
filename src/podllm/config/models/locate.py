"""Finds each wanted repository: in a folder, in a cache, or on the hub."""

import os
import re
import shutil
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Self

from podllm.config.findings import Findings
from podllm.config.models import cache, files
from podllm.config.models.wanted import Role, Wanted
from podllm.config.options import Options
from podllm.config.settings import RUNPOD_VOLUME, Settings
from podllm.errors import StartupError

if TYPE_CHECKING:
    from podllm.config.models.transfer import Transfer

_HUB_CACHE = "huggingface-cache/hub"
_GGUF_NAME = re.compile(r".*\.gguf|[\w.-]+/[\w.-]+:(UD-)?(I?Q\d|B?F16|F32)\w*", re.IGNORECASE)
_AT_ONCE = 8


@dataclass(frozen=True)
class Places:
    searched: Sequence[Path]
    targets: Sequence[Path]
    """Where a download may go, best first."""

    @classmethod
    def of(cls, settings: Settings, options: Options) -> Self:
        from huggingface_hub import constants

        base = _paths(settings.model_base_path)
        volume = [path / _HUB_CACHE for path in base]
        chosen, usual = _paths(options.text("download_dir")), Path(constants.HF_HUB_CACHE)
        first = _paths(settings.baked_model_path, f"{RUNPOD_VOLUME}/{_HUB_CACHE}")
        return cls([*first, *volume, *base, *chosen, usual], [*chosen, *volume, usual])


@dataclass
class Located:
    wanted: Wanted
    folder: Path | None
    """None where vLLM fetches it by itself: from object storage, from ModelScope, or as GGUF."""
    weights: dict[str, int] = field(default_factory=dict)
    """The size of each file."""
    pending: list["Transfer"] = field(default_factory=list)
    """The weights that are still on the hub. All else is in `folder`."""
    is_gguf: bool = False
    warning: str | None = None

    @property
    def path(self) -> str:
        return str(self.folder or self.wanted.name)


def locate_all(wanted: Iterable[Wanted], places: Places) -> list[Located | StartupError]:
    """Uses threads, so a start calls it in a child."""

    def attempt(one: Wanted) -> Located | StartupError:
        try:
            return _locate(one, places)
        except StartupError as error:
            return error

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        return list(pool.map(attempt, wanted))


def keep_found(outcomes: list[Located | StartupError], findings: Findings) -> list[Located]:
    for outcome in outcomes:
        if isinstance(outcome, StartupError):
            findings.add(outcome)
        elif outcome.warning:
            findings.warn(outcome.warning)
    return [outcome for outcome in outcomes if isinstance(outcome, Located)]


def _locate(wanted: Wanted, places: Places) -> Located:
    path = Path(os.path.expanduser(wanted.name))
    if os.path.isdir(path):
        return _in_folder(wanted, path.absolute())
    if wanted.name.startswith(("/", ".", "~")) and not os.path.exists(path):
        raise StartupError(
            f"{wanted} does not exist. Check the path, and that its volume is attached: "
            f"a serverless worker sees a network volume at {RUNPOD_VOLUME}, not at /workspace."
        )
    if _GGUF_NAME.fullmatch(wanted.name):
        return Located(wanted, None, is_gguf=True)
    if os.path.exists(path):
        raise StartupError(f"{wanted} is a file. Name the folder that holds it.")
    from_modelscope = os.environ.get("VLLM_USE_MODELSCOPE", "").lower() in ("1", "true")
    if from_modelscope or re.match(r"(s3|gs|az)://", wanted.name):
        return Located(wanted, None)
    for place in places.searched:
        if snapshot := cache.find_whole_copy(place, wanted):
            return _in_folder(wanted, snapshot.absolute())
    return _on_hub(wanted, places)


def _in_folder(wanted: Wanted, folder: Path) -> Located:
    names = files.list_folder(folder)
    weights = files.weight_files(wanted, names, folder)
    if not _is_loadable(wanted, names, weights):
        return Located(wanted, None, is_gguf=True)
    if broken := [name for name in weights if not files.is_whole(folder / name)]:
        raise StartupError(
            f"{wanted} is incomplete: {', '.join(broken[:3])} is missing or cut short. "
            "Copy it again; a git clone needs `git lfs pull`."
        )
    return Located(wanted, folder, {name: (folder / name).stat().st_size for name in weights})


def _is_loadable(wanted: Wanted, names: list[str], weights: list[str]) -> bool:
    """False for GGUF, which is a plugin's business. Raises where a needed file is absent."""
    if not weights and files.needs_weights(wanted) and any(n.endswith(".gguf") for n in names):
        return False
    if config := files.missing_config(wanted, names):
        is_adapter = wanted.role is Role.MODEL and "adapter_config.json" in names
        raise StartupError(
            f"{wanted} is a LoRA adapter. Name its base model there, and it in LORA_MODULES."
            if is_adapter
            else f"{wanted} has no {config}. Name the folder or repository that holds one."
        )
    if not weights and files.needs_weights(wanted):
        raise StartupError(
            f"{wanted} has no weights that LOAD_FORMAT={wanted.load_format} can read. "
            "Use a copy with .safetensors files, or change LOAD_FORMAT."
        )
    # A tokenizer made of code alone has only its configuration.
    if wanted.needs_tokenizer and not (
        "tokenizer_config.json" in names or files.has_tokenizer(names)
    ):
        raise StartupError(f"{wanted} has no tokenizer. Set TOKENIZER to one that fits it.")
    return True


def _on_hub(wanted: Wanted, places: Places) -> Located:
    # Imported here, so that a start from a cached copy never loads the hub's client.
    from podllm.config.models import hub
    from podllm.config.models.transfer import Transfer, disk_error

    commit, names = hub.list_files(wanted)
    if not _is_loadable(wanted, names, candidates := files.weight_files(wanted, names, None)):
        return Located(wanted, None, is_gguf=True)
    small = files.small_files(names)
    offered = [name for name in candidates if name in names]
    remote = {file.name: file for file in hub.describe_files(wanted, commit, small + offered)}

    def snapshot_in(target: Path) -> Path:
        return cache.repository_folder(target.absolute(), wanted) / "snapshots" / commit

    def has_room(target: Path) -> bool:
        here = sum(Transfer(wanted, f, snapshot_in(target)).bytes_here() for f in remote.values())
        return sum(file.size for file in remote.values()) - here < shutil.disk_usage(target).free

    writable = (target for target in places.targets if cache.is_writable(target))
    target = next(filter(has_room, writable), None)
    target = target or next(filter(cache.is_writable, places.targets), places.targets[0])
    snapshot = snapshot_in(target)
    transfers = [Transfer(wanted, remote[name], snapshot) for name in small]
    try:
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            list(pool.map(Transfer.run, transfers))
        # Named only now, so that a snapshot never holds half a tokenizer.
        for transfer in transfers:
            transfer.link()
        cache.write_ref(snapshot.parents[1], wanted.ref, commit)
    except OSError as error:
        raise disk_error(error, wanted, snapshot) from None

    weights = files.weight_files(wanted, names, snapshot)
    if absent := [name for name in weights if name not in names]:
        raise StartupError(f"{wanted} lacks {absent[0]} on the hub. Choose another revision.")
    unseen = [name for name in weights if name not in remote]
    remote |= {file.name: file for file in hub.describe_files(wanted, commit, unseen)}
    located = Located(wanted, snapshot, {name: remote[name].size for name in weights})
    located.pending = [Transfer(wanted, remote[name], snapshot) for name in weights]
    if target != places.targets[0]:
        located.warning = (
            f"{places.targets[0]} is read-only or too full, so downloads go to {target} and may "
            "be repeated at each start. Make room, or set MODEL_BASE_PATH."
        )
    return located


def _paths(*names: str | None) -> list[Path]:
    return [Path(name).expanduser() for name in names if name]
