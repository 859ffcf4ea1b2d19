"""Which of a repository's files vLLM will read, and whether a folder has them all."""

import json
import re
import zipfile
from collections.abc import Collection
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath
from typing import Any

from podllm.models.refs import ModelRef, Role

# The first pattern with a match is the one that vLLM's loader takes.
_MISTRAL = "consolidated*.safetensors"
_PATTERNS = {
    "auto": (_MISTRAL, "*.safetensors", "*.bin", "*.pt"),
    "hf": ("*.safetensors", "*.bin", "*.pt"),
    "mistral": (_MISTRAL,),
    "pt": ("*.pt",),
    "npcache": ("*.bin",),
    "tensorizer": ("*.tensors",),
}
CONFIGS = ("config.json", "params.json")
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt")
_TRAINING_STATE = re.compile(r"(training_args|optimizer|scheduler|scaler|rng_state|openvino).*")
_SHARD = re.compile(r"(.*-)\d{5}-of-(\d{5,6})(\.\w+)")
_SMALL_KINDS = {".json", ".txt", ".model", ".tiktoken", ".jinja", ".py", ".spm", ".yaml", ".codes"}
# What a few architectures read besides their main weights, sentence-transformers' layers first.
_SIDE_WEIGHTS = re.compile(
    r"(\d+_\w+|adapters/[\w-]+|\w+-lora|\w+_tokenizer|whisper-[\w-]+|transformer|vision_encoder)"
    r"/([^/]+\.safetensors|pytorch_model\.bin)"
    r"|(sparse_linear|colbert_linear|mask_embedding)\.pt|joint_head\.safetensors"
)
_OTHER_RUNTIMES = re.compile(r"original|metal|onnx|openvino|coreml|runs|checkpoint-\d+|\..*")
_TOKENIZERS = ("tokenizer.json", "tekken.json", "vocab.*", "*.model", "*.model.v*", "*tiktoken*")


def small_files(names: Collection[str]) -> list[str]:
    """Pick what the pre-flight reads: configuration, tokenizer, templates and code."""
    paths = [PurePosixPath(name) for name in names]
    return [
        str(path)
        for path in paths
        if (path.suffix in _SMALL_KINDS or fnmatch(path.name, "tokenizer.model*"))
        and not _OTHER_RUNTIMES.fullmatch(path.parts[0])
    ]


def configs_and_indexes(names: Collection[str]) -> list[str]:
    """The few small files that sizing a model needs."""
    return [name for name in names if name in CONFIGS or re.fullmatch(r"[^/]*\.index\.json", name)]


def companions(names: Collection[str]) -> list[str]:
    """What is read beside the main weights, whichever format those are loaded in."""
    return sorted({*small_files(names), *_side_weights(names)})


def needs_weights(ref: ModelRef) -> bool:
    return ref.role not in (Role.TOKENIZER, Role.CONFIG) and ref.load_format != "dummy"


def weight_files(ref: ModelRef, names: Collection[str], folder: Path | None) -> list[str]:
    """The weights that will be loaded, present or not. `folder` holds their index, if any."""
    if not needs_weights(ref):
        return []
    side = _side_weights(names)
    top = [
        name
        for name in names
        if "/" not in name
        and name not in side
        and not _TRAINING_STATE.fullmatch(name)
        and not any(fnmatch(name, pattern) for pattern in ref.ignore_patterns)
    ]
    patterns = _PATTERNS.get(ref.load_format, _PATTERNS["hf"])
    for pattern in ADAPTER_WEIGHTS if ref.role is Role.ADAPTER else patterns:
        if matches := [name for name in top if fnmatch(name, pattern)]:
            listed = _indexed(pattern, folder) if folder else set()
            chosen = listed if listed & set(matches) else _with_all_shards(matches)
            return sorted(chosen | side)
    # A model laid out as a pipeline has nothing at the top.
    return sorted(side) if any(name.startswith("transformer/") for name in side) else []


def _indexed(pattern: str, folder: Path) -> set[str]:
    index = {
        _MISTRAL: "consolidated.safetensors.index.json",
        "*.safetensors": "model.safetensors.index.json",
        "*.bin": "pytorch_model.bin.index.json",
    }.get(pattern)
    try:
        return set(json.loads((folder / str(index)).read_bytes())["weight_map"].values())
    except (OSError, ValueError, KeyError):
        return set()


def _with_all_shards(names: list[str]) -> set[str]:
    """Add the shards that a name such as 00001-of-00004 implies."""
    shards = {match.groups() for name in names if (match := _SHARD.fullmatch(name))}
    return set(names) | {
        f"{stem}{number:05d}-of-{count}{suffix}"
        for stem, count, suffix in shards
        if f"{stem}00000-of-{count}{suffix}" not in names
        for number in range(1, int(count) + 1)
    }


def _side_weights(names: Collection[str]) -> set[str]:
    side = {name for name in names if _SIDE_WEIGHTS.fullmatch(name)}
    safe = {PurePosixPath(name).parent for name in side if name.endswith(".safetensors")}
    return {
        name for name in side if not (name.endswith(".bin") and PurePosixPath(name).parent in safe)
    }


def is_mistral_format(weights: Collection[str]) -> bool:
    return any(fnmatch(name, _MISTRAL) for name in weights)


def missing_config(ref: ModelRef, names: Collection[str]) -> str | None:
    if ref.role is Role.TOKENIZER:
        return None
    if ref.role is Role.ADAPTER:
        return None if "adapter_config.json" in names else "adapter_config.json"
    return None if any(name in names for name in CONFIGS) else "config.json"


def read_config(folder: Path) -> dict[str, Any]:
    """Parse the model's configuration, if it has one. Raises `OSError` or `ValueError`."""
    path = next((folder / name for name in CONFIGS if (folder / name).is_file()), None)
    if not isinstance(config := json.loads(path.read_bytes()) if path else {}, dict):
        raise ValueError("it is not a JSON object")
    return config


def verifier_of(folder: Path | None) -> str | None:
    """The model that a checkpoint in the speculators format drafts for, if `folder` holds one."""
    try:
        config = read_config(folder) if folder else {}
        return str(config["speculators_config"]["verifier"]["name_or_path"] or "") or None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def has_tokenizer(names: Collection[str]) -> bool:
    return any(fnmatch(name, pattern) for name in names for pattern in _TOKENIZERS)


def list_folder(folder: Path) -> list[str]:
    """List the files, as deep as weights lie. A broken link does not count."""
    paths = [*folder.glob("*"), *folder.glob("*/*"), *folder.glob("adapters/*/*")]
    return [path.relative_to(folder).as_posix() for path in paths if path.is_file()]


def is_whole(path: Path) -> bool:
    """Whether a file of weights has its full length.

    A safetensors file states its own length, and torch saves a zip, which ends in its index.
    """
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            if path.suffix != ".safetensors":
                return size > 0 and (file.read(4) != b"PK\3\4" or zipfile.is_zipfile(file))
            length = int.from_bytes(file.read(8), "little")
            if length >= size:
                return False
            tensors = json.loads(file.read(length))
        ends = [entry["data_offsets"][1] for key, entry in tensors.items() if key != "__metadata__"]
    except (OSError, ValueError, AttributeError, KeyError):
        return False
    return bool(size >= 8 + length + max(ends, default=0))
