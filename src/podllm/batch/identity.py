"""What decides a batch's answers, and so must not change within one output."""

import hashlib
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from podllm.batch.options import BatchOptions
from podllm.config import Config
from podllm.config.aliases import main_name
from podllm.config.known import is_option
from podllm.config.raw import Origin, RawSetting
from podllm.models.files import list_folder
from podllm.models.refs import Role, list_model_refs

_CHANGES_NO_ANSWER = re.compile(
    "|".join(
        [
            # Speed and memory.
            r".*(parallel|cudagraph|offload|prefix_cach|chunked|schedul|numa_|_timeout).*",
            r"(max_num|long_prefill|mm_processor_cache|safetensors|distributed|startup)_.*",
            r".*_memory_(utilization|bytes)|(max_(cpu_)?|fully_sharded_)loras|max_concurrency",
            r"block_size|num_gpu_blocks_override|enforce_eager|compilation_config|device_ids",
            r"optimization_level|performance_mode|offline_batching|(attention|moe)_backend",
            r"disable_custom_all_reduce|skip_mm_profiling|renderer_num_workers",
            # Where files are, and who may do what.
            r"model_base_path|baked_model_path|download_dir|refresh_model|vllm_config_file",
            r"model_loader_extra_config|hf_token|.*api_key|allowed_.*",
            r"max_(.*_bytes|sequences_per_job|logprobs|lora_rank)|served_model_name",
            # Logs, streams and the job loop.
            r"(.*_)?log(ging)?_.*|.*(metrics|trace).*|use_tqdm_on_load|on_startup_error",
            r"default_(min_)?batch_size.*|stream_flush_ms|output_format|raw_openai_output",
            r"shutdown_grace|job_loop|load_balancer",
        ]
    )
)
_SNAPSHOT = re.compile(r".*/models--(.+)/snapshots/([0-9a-f]{40})/?")
_MODEL_FILES = (
    *(".safetensors", ".bin", ".pt", ".gguf", ".model", ".jinja"),
    *("config.json", "tokenizer.json", "params.json", "tekken.json"),
)
_SAMPLES, _SAMPLE_BYTES = 256, 4096


def decides_answers(setting: str) -> bool:
    """Whether a setting may change an answer. One that is not known to be harmless may."""
    return not _CHANGES_NO_ANSWER.fullmatch(main_name(setting))


def deciding_settings(config: Config) -> dict[str, RawSetting]:
    """Return the engine's settings that are set, and may change an answer."""
    names = {
        given.name
        for given in config.entries
        if given.origin is not Origin.VARIABLE or is_option(given.name.upper())
    }
    return {name: given for name in names if decides_answers(name) and (given := config.get(name))}


def deciding_options(options: BatchOptions, served_model: str | None) -> dict[str, Any]:
    """Collect the options that a resume must repeat."""
    defaults, reader = options.defaults, options.reader
    decided: dict[str, Any] = {}
    if not options.endpoint:
        decided = {name: given.text for name, given in deciding_settings(options.config).items()}
        if os.path.isfile(template := decided.get("chat_template", "")):
            decided["chat_template"] = hashlib.sha256(Path(template).read_bytes()).hexdigest()
    decided |= {**defaults.sampling, **defaults.fields, **(defaults.embedding or {})}
    decided |= {"column": reader.column, "encoding": options.encoding, "limit": options.limit}
    decided |= {"template": reader.template and reader.template.text, "system": reader.system}
    decided |= {"split": options.split, "subset": options.subset, "row_options": reader.row_options}
    decided |= {"schema": options.layout.schema, "embed": options.embed or None}
    decided["cache_salt"] = None  # It changes no answer, and is not for a file's readers.
    decided["wrap"] = options.wrap and options.wrap.fingerprint
    if options.endpoint:
        decided["model"] = options.model or served_model or options.endpoint
    return {name: value for name, value in decided.items() if value is not None}


def revisions_of(paths: Mapping[str, str], *, here: bool = True) -> dict[str, str]:
    """Identify what an engine has loaded: `OWNER/NAME@COMMIT`, its files' digest, or its path."""

    @cache
    def identify(path: str) -> str:
        if snapshot := _SNAPSHOT.fullmatch(path):
            return f"{snapshot[1].replace('--', '/').lower()}@{snapshot[2]}"
        return _files_digest(Path(path)) if here and os.path.exists(path) else path

    return {role: identify(path) for role, path in paths.items()}


def pinned(options: BatchOptions, revisions: Mapping[str, str]) -> BatchOptions:
    """Have the engine load the recorded commits, wherever their branches are now."""
    if options.endpoint or not revisions:
        return options
    names = {ref.role: ref.repository.lower() for ref in list_model_refs(options.config)}
    pins = {}
    for role, setting in ((Role.MODEL, "revision"), (Role.TOKENIZER, "tokenizer_revision")):
        repository, _, commit = revisions.get(role.value, "").partition("@")
        if commit and repository == names.get(role, names.get(Role.MODEL)):
            pins[setting] = commit
    others = {name: value for name, value in options.engine.items() if main_name(name) not in pins}
    return replace(options, engine=others | pins)


def _files_digest(model: Path) -> str:
    """Hash evenly spaced pieces of a model's files. All of them would take minutes to read."""
    digest = hashlib.sha256()
    folder = model if model.is_dir() else model.parent
    for name in sorted(list_folder(folder)) if model.is_dir() else [model.name]:
        if name.endswith(_MODEL_FILES) and not name.startswith((".", "checkpoint-")):
            size = (folder / name).stat().st_size
            digest.update(b"%d" % size)
            with (folder / name).open("rb") as file:
                for offset in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                    file.seek(offset)
                    digest.update(file.read(_SAMPLE_BYTES))
    return f"sha256:{digest.hexdigest()}"
