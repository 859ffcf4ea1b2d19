"""Turns sparse attention on, or says why the model runs dense."""

import logging
from dataclasses import asdict
from importlib import import_module
from typing import Any

from vllm import platforms

from podllm.config import Findings, Settings
from podllm.engine.options import EngineOptions
from podllm.engine.sparse.sparsity import (
    CONFIG_KEY,
    KEY_BLOCK,
    QUERY_BLOCK,
    Sparsity,
    chunks_hold_a_block,
)
from podllm.system.processes import in_fork

log = logging.getLogger(__name__)

_CPU_MIN_TOKENS = 4096
# On an A100, MInference's authors measure a loss at 10,000 tokens and the first gain at 50,000.
_GPU_MIN_TOKENS = 50_000

_HOOKS = {
    "worker_extension_cls": "podllm.engine.sparse.worker.SparseWorker",
    "scheduler_cls": "podllm.engine.sparse.patch_scheduler.create_scheduler",
}


def plan_sparse_attention(
    engine: EngineOptions, model_config: Any, settings: Settings, findings: Findings
) -> None:
    """Set vLLM's options for it, unless it is plain already that it cannot apply."""
    on_cpu = platforms.current_platform.is_cpu()
    if obstacle := (
        _in_model(model_config) or _in_options(engine) or in_fork(lambda: _in_vllm(on_cpu))
    ):
        findings.warn(_runs_dense(obstacle))
        return
    min_tokens = settings.minference_min_tokens or (_CPU_MIN_TOKENS if on_cpu else _GPU_MIN_TOKENS)
    entry = {CONFIG_KEY: asdict(Sparsity(min_tokens, settings.minference_density))}
    engine.override("additional_config", engine.args.additional_config | entry)
    for option, path in _HOOKS.items():
        engine.override(option, path)
    if on_cpu:
        engine.default("block_size", KEY_BLOCK)


async def start_sparse_attention(llm: Any) -> Sparsity | None:
    """Have the workers check themselves. Returns None if the model runs dense."""
    if not (sparsity := Sparsity.of(llm.vllm_config)):
        return None
    obstacle = _in_limits(llm.vllm_config, sparsity) or next(
        filter(None, await llm.collective_rpc("check_sparse_attention")), None
    )
    if obstacle:
        log.warning("%s", _runs_dense(obstacle))
        return None
    await llm.collective_rpc("enable_sparse_attention")
    log.info(
        "Sparse attention is on: past its first %d tokens, a prompt attends to %g%% of the keys.",
        sparsity.min_tokens,
        100 * sparsity.density,
    )
    return sparsity


def _in_model(config: Any) -> str | None:
    traits = {
        "latent attention": config.use_mla,
        "sliding windows": config.get_sliding_window() or config.attention_chunk_size,
        "recurrent layers": config.is_hybrid or config.is_attention_free,
        "attention that is not causal": (
            config.attn_type != "decoder" or config.is_mm_prefix_lm or config.is_diffusion
        ),
    }
    return next((f"the model has {trait}" for trait, present in traits.items() if present), None)


def _in_options(engine: EngineOptions) -> str | None:
    args = engine.args
    for option in _HOOKS:
        if getattr(args, option):
            return f"{engine.source(option)} takes a place that it needs"
    if args.kv_cache_dtype not in ("auto", "float16", "bfloat16"):
        return "the KV cache is quantized"
    if args.decode_context_parallel_size * args.prefill_context_parallel_size > 1:
        return "context parallelism spreads the keys over several GPUs"
    return None


def _in_vllm(on_cpu: bool) -> str | None:
    """Each module checks its targets. Call it in a fork, since importing them may open CUDA."""
    try:
        for path in _HOOKS.values():
            import_module(path.rpartition(".")[0])
        import_module(f"podllm.engine.sparse.{'cpu' if on_cpu else 'flash_attention'}")
    except Exception as error:
        return f"it does not fit this vLLM ({error.__context__ or error})"
    return None


def _in_limits(vllm_config: Any, sparsity: Sparsity) -> str | None:
    """These are settled only as the engine starts."""
    if (context := vllm_config.model_config.max_model_len) <= sparsity.min_tokens:
        return f"the context ({context}) ends before MINFERENCE_MIN_TOKENS ({sparsity.min_tokens})"
    if not chunks_hold_a_block(vllm_config.scheduler_config):
        return (
            f"it needs chunks of {QUERY_BLOCK} tokens, for which MAX_NUM_BATCHED_TOKENS less "
            "MAX_NUM_SEQS, or LONG_PREFILL_TOKEN_THRESHOLD, is too low"
        )
    return None


def _runs_dense(obstacle: str) -> str:
    return f"USE_MINFERENCE is set, but {obstacle}. The model runs with dense attention."
