"""What a model needs of a GPU under the given settings, from its metadata alone."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from podllm.config import Config
from podllm.errors import InvalidRequest
from podllm.fields.values import read_boolean, read_object
from podllm.models.locate import CacheDirs, ResolvedModel, locate_metadata
from podllm.models.refs import ModelRef, Role, list_model_refs
from podllm.models.shape import CannotSize, ModelConfig, Shape, kv_value_bytes

USUAL_CONTEXT = 8192
_VLLM_MEMORY_SHARE = 0.92
_QUANTIZED_AT_LOAD = {"fp8": 1.0, "experts_int8": 1.0, "bitsandbytes": 0.56}
"""Bytes for each weight, scales included."""
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
_NOT_COUNTED = ("cpu_offload_gb", "num_gpu_blocks_override")


@dataclass(frozen=True)
class Needs:
    """A model, the load that it must hold, and the engine options that bear on memory."""

    model: str
    shape: Shape
    weights_bytes: int
    """Of the files, with adapters and a draft model."""
    loaded_bytes: int
    kv_value_bytes: int
    context: int
    concurrency: int
    memory_share: float = _VLLM_MEMORY_SHARE
    kv_cache_bytes: int | None = None
    """On each GPU, where a setting fixes it."""
    batch_tokens: int | None = None
    tensor_parallel: int | None = None
    pipeline_parallel: int = 1
    data_parallel: int = 1
    expert_parallel: bool = False


def read_needs(options: Config, context: int | None, concurrency: int) -> Needs:
    findings, setting = options.findings, options.read
    refs = list_model_refs(options)
    overrides = dict(setting("hf_overrides", read_object) or {})
    if scaling := setting("rope_scaling", read_object):
        overrides["rope_scaling"] = scaling
    if setting("disable_sliding_window", read_boolean):
        overrides["use_sliding_window"] = False
    length = setting("max_model_len", lambda text: 0 if text in ("auto", "-1") else _count(text))
    engine: dict[str, Any] = {
        "memory_share": setting("gpu_memory_utilization", _share),
        "kv_cache_bytes": setting("kv_cache_memory_bytes", _count),
        "batch_tokens": setting("max_num_batched_tokens", _count),
        "tensor_parallel": setting("tensor_parallel_size", _count),
        "pipeline_parallel": setting("pipeline_parallel_size", _count),
        "expert_parallel": setting("enable_expert_parallel", read_boolean),
        "data_parallel": setting("data_parallel_size", _count),
    }
    findings.raise_errors()

    found = _read_files(refs, options)
    described_by = next((ref for ref in found if ref.role is Role.CONFIG), next(iter(found)))
    try:
        shape = Shape.read(_overridden(found[described_by].config, overrides))
        longest = shape.longest_context
    except (ValueError, TypeError, AttributeError) as reason:
        raise CannotSize(f"{described_by} cannot be sized, because {reason}.") from None
    if longest and not _may_be_longer(options.environ):
        limit = f"{refs[0].name} takes at most {longest:,} tokens, unless ROPE_SCALING extends it."
        if context and context > longest:
            raise InvalidRequest(f"--context is {context:,}, and {limit}")
        if length and length > longest:
            findings.warn(f"{options.source('max_model_len')} will be lowered: {limit}")
            length = longest
    _warn_of_what_is_left_out(shape, options)

    weights = sum(files.weights_bytes for files in found.values())
    width = 4 if (options.text("dtype") or "").lower() in ("float32", "float") else 2
    return Needs(
        model=refs[0].name,
        shape=shape,
        weights_bytes=weights,
        loaded_bytes=round(weights * _growth_at_load(shape.config, width, options)),
        kv_value_bytes=kv_value_bytes((options.text("kv_cache_dtype") or "").lower(), width),
        context=context or length or min(longest or USUAL_CONTEXT, USUAL_CONTEXT),
        concurrency=concurrency,
        **{name: value for name, value in engine.items() if value},
    )


def _read_files(refs: list[ModelRef], options: Config) -> dict[ModelRef, ResolvedModel]:
    options.export()
    if os.environ.get("HF_TOKEN", "").startswith("{{"):
        del os.environ["HF_TOKEN"]  # It names one of RunPod's secrets, which only a worker gets.
    caches = CacheDirs.of(options.settings, options.text("download_dir"))
    # Dummy weights take as much room as real ones.
    real = [replace(ref, load_format=ref.load_format.replace("dummy", "auto")) for ref in refs]
    found = {}
    for ref in (ref for ref in real if ref.role is not Role.TOKENIZER):
        try:
            found[ref] = locate_metadata(ref, caches)
        except CannotSize as reason:
            if ref.role is not Role.ADAPTER:
                raise
            options.findings.warn(f"{reason.message} The estimate leaves it out.")
    return found


def _count(text: str) -> int:
    """Read a count as vLLM does: 8k is 8,000 and 8K is 8,192."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([kmgKMG]?)", text)
    if not match or (count := int(float(match[1]) * _UNITS[match[2]])) < 1:
        raise ValueError("a whole number above 0")
    return count


def _share(text: str) -> float:
    if not re.fullmatch(r"\d*\.?\d+", text) or not 0 < float(text) <= 1:
        raise ValueError("a number above 0 and no more than 1")
    return float(text)


def _may_be_longer(environ: Mapping[str, str]) -> bool:
    return environ.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "").lower() in ("1", "true")


def _overridden(config: ModelConfig, overrides: ModelConfig) -> ModelConfig:
    merged = dict(config)
    for key, value in overrides.items():
        is_part = key.endswith("_config") and isinstance(value, dict)
        merged[key] = {**(config.get(key) or {}), **value} if is_part else value
    return merged


def _growth_at_load(config: ModelConfig, width: int, options: Config) -> float:
    """The loaded weights' size over the files'. Files that are not quantized are cast."""
    if config.get("quantization_config") or config.get("quantization"):
        return 1
    stored = 4 if config.get("dtype", config.get("torch_dtype")) == "float32" else 2
    return _QUANTIZED_AT_LOAD.get((options.text("quantization") or "").lower(), width) / stored


def _warn_of_what_is_left_out(shape: Shape, options: Config) -> None:
    findings = options.findings
    if shape.has_recurrent_state:
        findings.warn("The estimate leaves out the state that this model's recurrent layers keep.")
    if options.get("lora_sources"):
        findings.warn("The estimate leaves out the GPU memory for adapters from LORA_SOURCES.")
    for name in _NOT_COUNTED:
        if options.text(name) not in (None, "0", "false"):
            findings.warn(f"The estimate leaves out the effect of {options.source(name)}.")
