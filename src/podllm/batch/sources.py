"""Where a batch's options come from: flags, a JSON file and the environment."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from podllm.batch.reading.columns import folded
from podllm.batch.reading.json_files import find_lmflow_type, scan
from podllm.batch.reading.row import JOB_OPTIONS
from podllm.config.aliases import BATCH_NAMES
from podllm.fields.casts import FLAG, OBJECT
from podllm.fields.flags import split_flags
from podllm.fields.names import Fields
from podllm.fields.values import clean, json_or_text, means_unset
from podllm.jobs.sampling import OTHER_NAMES, SAMPLING_NAMES

_LISTS = (
    *("stop", "bad_words", "guided_choice"),
    *("stop_token_ids", "allowed_token_ids", "logprob_token_ids"),
)


def split_arguments(arguments: Sequence[str]) -> tuple[list[str], list[tuple[str, Any]]]:
    """Sort a command line into its paths and its flags. A flag with no value means true."""
    paths, words = split_flags(arguments)
    flags: list[tuple[str, Any]] = []
    for flag, values in words:
        if values:
            flags.append((flag[2:], values[0]))
        else:
            flags.append((flag[2:].removeprefix("no-"), not flag.startswith("--no-")))
    return paths, flags


def from_flags(flags: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    """Read flags into options. One that takes a list may be repeated."""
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
    """Read the sampling and job options. The engine reads its own variables."""
    names = sorted({*SAMPLING_NAMES, *JOB_OPTIONS})
    given = {name: clean(environ.get(name.upper(), "")) for name in names}
    return {name: _from_text(name, text) for name, text in given.items() if not means_unset(text)}


def from_file(path: Path, encoding: str, *, output_given: bool) -> dict[str, Any] | None:
    """Read the options in a JSON file. Return None where the file is a data set."""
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
    if isinstance(items := json_or_text(text), list) and items:
        return items
    return [text] if name == "stop" else [item.strip() for item in text.split(",")]


def _by_own_names(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    fields = Fields()
    for typed, value in pairs:
        name = folded(typed)
        if name == "sampling_params" and value is not None:
            for inner, inner_value in OBJECT.read(typed, value).items():
                fields.add(inner, inner_value, f"{typed}.{inner}")
        elif value is not None:
            fields.add(BATCH_NAMES.get(name, name), value, typed)
    options = fields.values
    if (distributed := options.pop("enable_distributed_inference", None)) is not None:
        is_on = FLAG.read("enable_distributed_inference", distributed)
        options["instances"] = options.get("instances", 1) if is_on else None
    folder, name = options.pop("output_dir", None), options.pop("output_file_name", None)
    if name:
        options.setdefault("output", str(Path(str(folder or ""), str(name))))
    return options
