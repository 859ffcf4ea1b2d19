"""Turns a progress file of version 1 into one of version 2. No other file comes here."""

import hashlib
from collections.abc import Callable, Container, Iterator
from pathlib import Path
from typing import Any

from podllm.batch.progress import Header, Progress
from podllm.batch.reading.folders import TABLES, file_digest
from podllm.batch.reading.row import JOB_OPTIONS, Row
from podllm.batch.reading.template import as_text
from podllm.batch.results import Result
from podllm.jobs.sampling import SAMPLING_NAMES

# Version 1 recorded these wherever they were set. Other options may have been set unrecorded, or
# say how to read a file that is now refused without them, which the rows' comparison covers.
_ALWAYS_RECORDED = {
    *(*SAMPLING_NAMES, *JOB_OPTIONS, "limit", "schema", "embed", "dimensions", "wrap"),
    *("retry_failed", "model", "revision", "tokenizer", "tokenizer_revision", "tokenizer_mode"),
    *("dtype", "quantization", "kv_cache_dtype", "max_model_len", "default_max_tokens"),
    *("hf_overrides", "generation_config", "override_generation_config", "rope_scaling"),
    *("rope_theta", "chat_template", "default_chat_template_kwargs", "lora_modules"),
    *("logprobs_mode", "logits_processors", "default_system_prompt", "reasoning_parser"),
    *("tool_call_parser", "runner", "convert"),
}
_EXTENSIONS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".tab", ".parquet", ".txt", ".text")


def migrate(
    progress: Progress,
    now: Header,
    inputs: list[str],
    own_files: Container[Path],
    rows: Callable[[], Iterator[Row]],
) -> int:
    """Discard the results that the rows would not get now, and return how many that were.

    The file of another batch keeps its results, and a header that shows the difference.
    """
    then, source = progress.header, Path(inputs[0])
    # A table that is refused now has to be mended, and its results hold all of its cells.
    is_edited = then["input"] != _digest(source, own_files)
    if len(inputs) > 1 or (is_edited and source.suffix.lower() not in TABLES):
        return 0
    options = {k: v for k, v in now["options"].items() if k not in _ALWAYS_RECORDED}
    if now["options"].get("apply_chat_template") is False:  # It was the default.
        options["apply_chat_template"] = False
    if (options := options | then["options"]) != now["options"]:
        progress.header = now | {"options": options}
        return 0
    outdated = _Outdated(rows(), options, is_edited)
    verdicts = {offset: outdated(result) for offset, result in progress.results()}
    discarded = [offset for offset, is_outdated in verdicts.items() if is_outdated]
    if is_edited and 2 * len(discarded) > len(verdicts):
        return 0
    progress.strike_out(discarded)
    progress.replace_header(now)
    return len(discarded)


def _digest(source: Path, own_files: Container[Path]) -> str:
    """Digest the files that version 1 took for data, which may be more than are read now."""
    paths = [source] if source.is_file() else []
    for path in sorted(source.iterdir()) if source.is_dir() else ():
        is_data = path.is_file() and path.suffix.lower() in _EXTENSIONS
        if is_data and path.resolve() not in own_files and not path.name.startswith((".", "~$")):
            paths.append(path)
    return hashlib.sha256(b"".join(map(file_digest, paths))).hexdigest()


class _Outdated:
    """Judges saved results, which come nearly in order, against the rows as they are read now."""

    def __init__(self, rows: Iterator[Row], options: dict[str, Any], is_edited: bool) -> None:
        self._rows, self._options, self._is_edited = rows, options, is_edited
        self._passed: dict[int, Row] = {}
        self._next = 0

    def __call__(self, result: Result) -> bool:
        while self._next <= result.index and (row := next(self._rows, None)):
            self._passed[row.position] = row
            self._next += 1
        row = self._passed.pop(result.index, None)
        if row is None or result.failed:  # Much that failed then can be answered now.
            return True
        kept = result.body.get("id"), result.body.get("metadata", {})
        if self._is_edited and kept != (row.id, row.metadata):
            return True
        # A question was a text to continue, and is a user's turn now.
        is_turn_now = row.is_question and "apply_chat_template" not in self._options | row.fields
        return is_turn_now or not _answers(result.body, row)


def _answers(saved: dict[str, Any], row: Row) -> bool:
    if row.problem or saved.get("index", row.index) != row.index:
        return False
    if row.is_request:
        return "custom_id" in saved and saved["custom_id"] == row.id
    # A column that has moved into or out of the metadata was, or is now, an option or a medium.
    same_columns = _names(saved.get("metadata")) == _names(row.metadata)
    return same_columns and as_text(saved.get("input")) == as_text(row.input)


def _names(metadata: Any) -> set[str]:
    return set(metadata) if isinstance(metadata, dict) else set()
