"""LoRA adapters: their names, their kind and rank, and whether their weights fit the model."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args

from vllm.config.lora import LoRAConfig, MaxLoRARanks
from vllm.lora.peft_helper import PEFTHelper

from podllm.config import Findings, Settings
from podllm.engine.lora import runs_on_ray
from podllm.engine.lora.layers import Layers, Shapes, read_shapes
from podllm.engine.options import EngineOptions
from podllm.models.adapter_sources import AdapterSources
from podllm.models.locate import ResolvedModel
from podllm.system.processes import in_fork

_RANKS = get_args(MaxLoRARanks)
# For LORA_SOURCES. With vLLM's one slot, a job would wait until another adapter's jobs had ended.
_IN_A_BATCH, _KEPT, _RANK = 4, 16, 64


def check_adapters(engine: EngineOptions, findings: Findings) -> None:
    """All that needs no weights. It also raises the rank limit to the adapters' own."""
    for adapter in engine.args.lora_modules or ():
        title = _title(engine, adapter)
        if adapter.name in engine.args.served_model_name:
            source = "served_model_name" if "served_model_name" in engine.given else "model"
            findings.error(
                f"{title} has the name that the model is served under ({engine.source(source)}). "
                "Rename one of them."
            )
        if not Path(adapter.path, "adapter_config.json").is_file():
            continue
        try:
            peft = PEFTHelper.from_local_dir(adapter.path, None)
            peft.validate_legal(LoRAConfig(max_lora_rank=max(_RANKS)))
        except (OSError, ValueError, TypeError) as error:
            findings.error(
                f"{title} is not one that vLLM can load: {str(error).rstrip('.')}. "
                "Merge it into the model, or use a plain LoRA adapter."
            )
            continue
        rank = max([peft.r, *peft.rank_pattern.values()])
        if rank > engine.args.max_lora_rank:
            enough = min(size for size in _RANKS if size >= rank)
            if "max_lora_rank" in engine.given:
                limit = engine.source("max_lora_rank")
                findings.error(f"{title} has rank {rank}. Raise {limit} to {enough}.")
            else:
                engine.override("max_lora_rank", enough)


def check_adapter_weights(
    engine: EngineOptions, model: Any, found: Sequence[ResolvedModel], findings: Findings
) -> None:
    """vLLM silently skips weights that match no layer, and fails late on a wrong size."""
    folders = {resolved.path: resolved for resolved in found if resolved.folder}
    adapters = [adapter for adapter in engine.args.lora_modules or () if adapter.path in folders]

    def judge() -> list[tuple[str, bool]]:
        """Each problem, and whether it is certain."""
        problems = []
        with suppress(Exception):  # Transformers lacks this architecture, so nothing is known.
            layers = Layers(model)
            for adapter in adapters:
                with suppress(Exception):  # The download or the engine reports unreadable weights.
                    shapes = _read_shapes(folders[adapter.path])
                    misfit = layers.misfit(shapes)
                    if problem := misfit or layers.no_match(shapes):
                        problems.append((f"{_title(engine, adapter)} {problem}", bool(misfit)))
        return problems

    # In a child, since importing a model's class may open CUDA.
    for problem, is_certain in in_fork(judge) if adapters else ():
        (findings.error if is_certain else findings.warn)(problem)


def plan_adapter_sources(
    engine: EngineOptions, model: Any, settings: Settings, findings: Findings
) -> None:
    """Make room for adapters that are not known yet."""
    if not settings.lora_sources:
        return
    args = engine.args
    engine.override("enable_lora", True)
    # A slot holds an adapter for every expert, which takes gigabytes.
    if not model.is_moe:
        engine.default("max_loras", min(_IN_A_BATCH, args.max_cpu_loras or _IN_A_BATCH))
        engine.default("max_lora_rank", max(_RANK, args.max_lora_rank))
    engine.default("max_cpu_loras", max(args.max_loras, _KEPT + len(args.lora_modules or ())))
    if runs_on_ray(args):
        findings.error("LORA_SOURCES does not work with vLLM's Ray back end. Use LORA_MODULES.")
    sources = AdapterSources.of(settings)
    for folder in sources.folders:
        if not os.path.isdir(folder):
            findings.warn(
                f"{folder} (LORA_SOURCES) is not a folder here. Check that its volume is attached."
            )
    for owner in filter(os.path.isdir, sources.owners):
        findings.warn(f"{owner} (LORA_SOURCES) is an owner on the hub. The folder is ./{owner}.")


def _title(engine: EngineOptions, adapter: Any) -> str:
    return f"The adapter '{adapter.name}' ({engine.source('lora_modules')})"


def _read_shapes(adapter: ResolvedModel) -> Shapes:
    name = next(name for name in adapter.weights if name.startswith("adapter_model."))
    if adapter.pending and name.endswith(".safetensors"):
        from podllm.models.hub import tensor_shapes

        return tensor_shapes(adapter.ref, str(adapter.commit), name)
    return read_shapes(Path(adapter.path, name))
