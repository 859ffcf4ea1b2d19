"""Where podllm's defaults differ from vLLM's, and the local paths of what was named."""

import os
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from vllm import platforms
from vllm.usage.usage_lib import UsageContext

from podllm.config import Settings
from podllm.engine.options import EngineOptions
from podllm.fields.values import read_path
from podllm.models.files import verifier_of
from podllm.models.locate import ResolvedModel
from podllm.models.refs import Role
from podllm.system.memory import fits_in_page_cache, memory_limit

AUTO_LENGTH = -1
_CPU_CACHE_GIGABYTES = "2"
_CPU_BLOCK = 32
_MEDIA_CACHE_SHARE, _MEDIA_CACHE_GIGABYTES = 1 / 32, 4
_DRAFT_OPTIONS = {
    "spec_model": "model",
    "spec_method": "method",
    "spec_tokens": "num_speculative_tokens",
}


def apply_defaults(engine: EngineOptions) -> None:
    args = engine.args
    args.disable_log_stats = engine.settings.disable_log_stats
    args.enable_log_requests = engine.settings.enable_log_requests
    engine.default("max_model_len", AUTO_LENGTH)
    engine.default("served_model_name", [args.model])
    # A new job then goes ahead of a large job's later sequences.
    engine.default("scheduling_policy", "priority")
    engine.default("enable_tokenizer_info_endpoint", True)  # lm-eval tokenizes through it.
    _size_media_cache(engine)
    if args.lora_modules:
        engine.override("enable_lora", True)
    if platforms.current_platform.is_cpu():
        _suit_cpu(engine)

    structured = args.structured_outputs_config
    if structured.backend not in ("auto", "xgrammar", "guidance"):
        engine.findings.warn(
            f"{engine.source('structured_outputs_config')} picks {structured.backend}, which "
            "refuses some jobs (json_object, grammars) that xgrammar and guidance answer."
        )


def usage_context(settings: Settings) -> UsageContext:
    """Return the context by which vLLM chooses its default batch sizes."""
    return UsageContext.LLM_CLASS if settings.offline_batching else UsageContext.OPENAI_API_SERVER


def _size_media_cache(engine: EngineOptions) -> None:
    """Size the media cache by the memory limit. The front end and the engine each have one."""
    args = engine.args
    size = round(min(memory_limit() * _MEDIA_CACHE_SHARE / 2**30, _MEDIA_CACHE_GIGABYTES), 2)
    if args.mm_processor_cache_type == "shm":
        size = 0
        engine.findings.warn(
            f"{engine.source('mm_processor_cache_type')}=shm needs MM_PROCESSOR_CACHE_GB. "
            "With that cache, a cancelled job can fail the next one that has the same image."
        )
    # Several renderers would share the cache without a lock, which vLLM refuses for pooling.
    engine.default("mm_processor_cache_gb", size if args.renderer_num_workers == 1 else 0)


def _suit_cpu(engine: EngineOptions) -> None:
    engine.default("enforce_eager", True)
    if engine.args.kv_cache_memory_bytes is None:
        os.environ.setdefault("VLLM_CPU_KVCACHE_SPACE", _CPU_CACHE_GIGABYTES)
    # RunPod's form sends 16, which suits a GPU and stops the CPU back end's start.
    if (engine.args.block_size or 0) % _CPU_BLOCK:
        engine.findings.warn(
            f"{engine.source('block_size')}={engine.args.block_size} is ignored on a CPU, "
            f"where it must be a multiple of {_CPU_BLOCK}."
        )
        engine.args.block_size = None
        del engine.given["block_size"]


def use_local_paths(engine: EngineOptions, found: Sequence[ResolvedModel]) -> None:
    """Replace each hub id with its folder, so that vLLM has no reason to call the hub."""
    args = engine.args
    for resolved in (resolved for resolved in found if resolved.folder):
        role, name, path = resolved.ref.role, resolved.ref.name, resolved.path
        if role is Role.MODEL:
            args.tokenizer = path if args.tokenizer == args.model else args.tokenizer
            args.model = path
            if _can_prefetch(args) and _gains_from_prefetch(resolved, engine.settings):
                engine.default("safetensors_load_strategy", "prefetch")
        elif role is Role.TOKENIZER:
            args.tokenizer = path
        elif role is Role.CONFIG:
            args.hf_config_path = path
        elif role is Role.ADAPTER:
            for adapter in args.lora_modules or ():
                adapter.path = path if adapter.path == name else adapter.path
        else:
            _use_draft(engine, resolved)


def _use_draft(engine: EngineOptions, draft: ResolvedModel) -> None:
    args = engine.args
    config = {**(args.speculative_config or {}), "model": draft.path}
    if verifier_of(draft.folder):
        from vllm.transformers_utils.configs.speculators.base import SpeculatorsConfig

        try:
            config = SpeculatorsConfig.extract_vllm_speculative_config(draft.config) | config
        except (ValueError, TypeError) as error:
            engine.findings.error(f"{draft.ref} is not a usable speculators checkpoint: {error}.")
    # vLLM refuses a key that is also given as an option of its own.
    for option, key in _DRAFT_OPTIONS.items():
        if getattr(args, option) is not None and key not in (args.speculative_config or {}):
            config.pop(key, None)
    args.spec_model = args.spec_model and draft.path
    if config:
        engine.override("speculative_config", config)


def _can_prefetch(args: Namespace) -> bool:
    """False with vLLM's multi-thread loader, which refuses any strategy but its own."""
    return not args.model_loader_extra_config.get("enable_multithread_load")


def _gains_from_prefetch(model: ResolvedModel, settings: Settings) -> bool:
    """Whether the weights fit in memory and are on a volume, where a memory map is slow."""
    base = settings.model_base_path
    on_volume = bool(base and Path(model.path).is_relative_to(read_path(base).absolute()))
    return on_volume and fits_in_page_cache(model.weights_bytes)
