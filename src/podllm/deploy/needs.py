"""What a model needs of a GPU under the given settings, from its metadata alone."""

import os
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from podllm.config import Config
from podllm.config.known import MEMORY_SHARE, dtype_name, read_number
from podllm.errors import InvalidRequest
from podllm.fields.values import is_on, read_boolean, read_object
from podllm.models.layers import ModelConfig
from podllm.models.locate import CacheDirs, ResolvedModel, locate_metadata
from podllm.models.quantization import stored_quantization
from podllm.models.refs import ModelRef, Role, list_model_refs
from podllm.models.shape import CannotSize, Shape
from podllm.models.splits import automatic_split

USUAL_CONTEXT = 8192
MOST_GPUS = 8
_QUANTIZED_AT_LOAD = {"fp8": 1.0, "experts_int8": 1.0, "bitsandbytes": 0.56}
"""Bytes for each weight, scales included."""
_AUTO = ("auto", "-1")
_NOT_COUNTED = ("cpu_offload_gb", "num_gpu_blocks_override")
_count = partial(read_number, rule={"type": "count", "gt": 0})
_share = partial(read_number, rule={"type": "float", "gt": 0, "le": 1})


class Model(NamedTuple):
    ref: ModelRef
    config: ModelConfig
    """With the settings' overrides."""
    weights_bytes: int
    """Of the files, with adapters and a draft model."""


@dataclass(frozen=True)
class Needs:
    """A model, the load that it must hold, and the engine options that bear on memory."""

    model: str
    shape: Shape
    weights_bytes: int
    loaded_bytes: int
    context: int
    concurrency: int
    memory_share: float = MEMORY_SHARE
    kv_cache_bytes: int | None = None
    """On each GPU, where a setting fixes it."""
    batch_tokens: int | None = None
    batch_size: int | None = None
    is_eager: bool = False
    tensor_parallel: int | None = None
    pipeline_parallel: int = 1
    data_parallel: int = 1
    expert_parallel: bool = False

    def gpu_counts(self) -> list[int]:
        """The numbers of GPUs at which the worker uses them all."""
        others = self.pipeline_parallel * self.data_parallel
        if self.tensor_parallel:
            return [self.tensor_parallel * others]
        model = self.shape.heads, self.shape.kv_heads, self.shape.config
        splits = {
            automatic_split(*model, gpus // others, expert_parallel=self.expert_parallel)
            for gpus in range(1, MOST_GPUS + 1)
        }
        return [split * others for split in sorted(splits)]


def read_model(options: Config) -> Model:
    refs = list_model_refs(options)
    overrides = dict(options.read("hf_overrides", read_object) or {})
    if scaling := options.read("rope_scaling", read_object):
        overrides["rope_scaling"] = scaling
    if options.read("disable_sliding_window", read_boolean):
        overrides["use_sliding_window"] = False
    options.findings.raise_errors()
    found = _read_files(refs, options)
    described_by = next((ref for ref in found if ref.role is Role.CONFIG), next(iter(found)))
    weights = sum(files.weights_bytes for files in found.values())
    return Model(refs[0], _overridden(found[described_by].config, overrides), weights)


def read_needs(model: Model, options: Config, context: int | None, concurrency: int) -> Needs:
    findings, setting, name = options.findings, options.read, model.ref.name
    length = setting("max_model_len", lambda text: 0 if text.lower() in _AUTO else _count(text))
    engine: dict[str, Any] = {
        "memory_share": setting("gpu_memory_utilization", _share),
        "kv_cache_bytes": setting("kv_cache_memory_bytes", _count),
        "batch_tokens": setting("max_num_batched_tokens", _count),
        "batch_size": setting("max_num_seqs", _count),
        "is_eager": setting("enforce_eager", read_boolean),
        "tensor_parallel": setting("tensor_parallel_size", _count),
        "pipeline_parallel": setting("pipeline_parallel_size", _count),
        "expert_parallel": setting("enable_expert_parallel", read_boolean),
        "data_parallel": setting("data_parallel_size", _count),
    }
    findings.raise_errors()

    dtype, *cache_dtypes = (
        dtype_name(options.text(option) or "auto")
        for option in ("dtype", "kv_cache_dtype", "mamba_ssm_cache_dtype")
    )
    width = 4 if dtype in ("float32", "float") else 2
    try:
        shape = Shape.read(model.config, width, *cache_dtypes)
        longest = shape.longest_context
    except (ValueError, TypeError, AttributeError) as reason:
        raise CannotSize(f"{model.ref} cannot be sized, because {reason}.") from None
    if longest and not is_on(options.environ, "VLLM_ALLOW_LONG_MAX_MODEL_LEN"):
        limit = f"{name} takes at most {longest:,} tokens, unless ROPE_SCALING extends it."
        if context and context > longest:
            raise InvalidRequest(f"--context is {context:,}, and {limit}")
        if length and length > longest:
            findings.warn(f"{options.source('max_model_len')} will be lowered: {limit}")
            length = longest
    _warn_of_what_is_left_out(shape, options)

    return Needs(
        model=name,
        shape=shape,
        weights_bytes=model.weights_bytes,
        loaded_bytes=round(model.weights_bytes * _growth_at_load(shape.config, width, options)),
        context=context or length or min(longest or USUAL_CONTEXT, USUAL_CONTEXT),
        concurrency=concurrency,
        **{key: value for key, value in engine.items() if value},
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


def _overridden(config: ModelConfig, overrides: ModelConfig) -> ModelConfig:
    merged = dict(config)
    for key, value in overrides.items():
        is_part = key.endswith("_config") and isinstance(value, dict)
        merged[key] = {**(config.get(key) or {}), **value} if is_part else value
    return merged


def _growth_at_load(config: ModelConfig, width: int, options: Config) -> float:
    """The loaded weights' size over the files'. Files that are not quantized are cast."""
    if stored_quantization(config) or config.get("quantization"):
        return 1
    stored = 4 if config.get("dtype", config.get("torch_dtype")) == "float32" else 2
    return _QUANTIZED_AT_LOAD.get((options.text("quantization") or "").lower(), width) / stored


def _warn_of_what_is_left_out(shape: Shape, options: Config) -> None:
    findings = options.findings
    if shape.unknown:
        findings.warn(
            f"This model's layers are described in an unknown way ({', '.join(shape.unknown)}), "
            "so the estimate counts them as full attention."
        )
    if shape.recurrent_layers and not shape.state_bytes:
        findings.warn("The estimate leaves out the state that this model's recurrent layers keep.")
    if options.get("lora_sources"):
        findings.warn("The estimate leaves out the GPU memory for adapters from LORA_SOURCES.")
    for name in _NOT_COUNTED:
        if options.text(name) not in (None, "0", "false"):
            findings.warn(f"The estimate leaves out the effect of {options.source(name)}.")
