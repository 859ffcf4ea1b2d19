"""Where a batch's options come from: flags, a JSON file and the environment."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from podllm.batch.reading.columns import folded
from podllm.batch.reading.json_files import find_lmflow_type, scan
from podllm.batch.reading.records import JOB_OPTIONS
from podllm.fields.casts import FLAG, OBJECT
from podllm.fields.names import Fields
from podllm.fields.values import clean, means_unset
from podllm.jobs.sampling import OTHER_NAMES, SAMPLING_NAMES

_OTHER_NAMES = {
    "model_name": "model",
    "model_name_or_path": "model",
    "dataset_path": "input",
    "results_path": "output",
    "inference_results_path": "output",
    "enable_decode_inference_result": "detokenize",
    "distributed_inference_num_instances": "instances",
    "vllm_inference_batch_size": "batch_size",
    "inference_batch_size": "batch_size",
    "enable_distributed_vllm_inference": "enable_distributed_inference",
    "torch_dtype": "dtype",
    **{
        f"{prefix}_{name}": name
        for prefix in ("vllm", "inference")
        for name in (
            "tensor_parallel_size",
            "data_parallel_size",
            "gpu_memory_utilization",
            "max_model_len",
        )
    },
}
_WITHOUT_EFFECT = (
    *("use_vllm", "inference_engine", "save_results", "save_inference_results"),
    "preprocessing_num_workers",
)
NOT_APPLIED = {
    "conversation_template": "conversations go through the model's own chat template. "
    "For another, give its Jinja file with --chat-template",
    "use_flash_attention": "vLLM chooses the fastest attention itself. "
    "To force one, use --attention-backend",
}
"""LMFlow's options that could matter, each with what happens in its place."""
_LISTS = (
    *("stop", "bad_words", "guided_choice"),
    *("stop_token_ids", "allowed_token_ids", "logprob_token_ids"),
)


def split_arguments(arguments: Sequence[str]) -> tuple[list[str], list[tuple[str, Any]]]:
    """Sort a command line into its paths and its flags. A flag with no value means true."""
    paths: list[str] = []
    flags: list[tuple[str, Any]] = []
    rest = list(arguments)
    while rest:
        word = rest.pop(0)
        if not word.startswith("--"):
            paths.append(word)
            continue
        name, equals, value = word[2:].partition("=")
        if equals:
            flags.append((name, value))
        elif name.startswith("no-"):
            flags.append((name.removeprefix("no-"), False))
        else:
            flags.append((name, rest.pop(0) if rest and not rest[0].startswith("--") else True))
    return paths, flags


def from_flags(flags: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    """An option that takes a list may be repeated."""
    lists: dict[str, list[Any]] = {}
    single = []
    for typed, text in flags:
        value = _from_text(folded(typed), text)
        if isinstance(value, list):
            lists.setdefault(folded(typed), []).extend(value)
        else:
            single.append((typed, value))
    return _by_own_names([*single, *lists.items()])


def from_environment(environ: Mapping[str, str]) -> dict[str, Any]:
    """Sampling and job options only. The engine reads its own variables."""
    names = sorted({*SAMPLING_NAMES, *JOB_OPTIONS})
    given = {name: clean(environ.get(name.upper(), "")) for name in names}
    return {name: _from_text(name, text) for name, text in given.items() if not means_unset(text)}


def from_file(path: Path, encoding: str, *, output_given: bool) -> dict[str, Any] | None:
    """The options in a JSON file, or None where the file is a data set."""
    if path.suffix.lower() != ".json" or not path.is_file():
        return None
    scanner = scan(path, encoding)
    if scanner.peek() != "{" or find_lmflow_type(path, encoding):
        return None
    pairs = [(key, scanner.value()) for key in scanner.keys()]  # noqa: SIM118
    if scanner.peek():
        return None
    names = {folded(key) for key, _ in pairs}
    names_input = names & {"input", "dataset_path"} and "instruction" not in names
    return _by_own_names(pairs) if names_input or not output_given else None


def _from_text(name: str, text: Any) -> Any:
    name = OTHER_NAMES.get(name, name)
    if name not in _LISTS or not isinstance(text, str):
        return text
    with contextlib.suppress(ValueError):
        if isinstance(items := json.loads(text), list) and items:
            return items
    return [text] if name == "stop" else [item.strip() for item in text.split(",")]


def _by_own_names(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    fields = Fields()
    for typed, value in pairs:
        name = folded(typed)
        if name == "sampling_params" and value is not None:
            for inner, inner_value in OBJECT.read(typed, value).items():
                fields.add(inner, inner_value, f"{typed}.{inner}")
        elif value is not None and name not in _WITHOUT_EFFECT:
            fields.add(_OTHER_NAMES.get(name, name), value, typed)
    options = fields.values
    if (distributed := options.pop("enable_distributed_inference", None)) is not None:
        is_on = FLAG.read("enable_distributed_inference", distributed)
        options["instances"] = options.get("instances", 1) if is_on else None
    folder, name = options.pop("output_dir", None), options.pop("output_file_name", None)
    if name:
        options.setdefault("output", str(Path(str(folder or ""), str(name))))
    return options
