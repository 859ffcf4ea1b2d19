"""`STARTUP_PROFILE`: how much of a GPU's speed is given up for a shorter start."""

import logging
import os
from argparse import Namespace
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from vllm import platforms

from podllm.config.settings import ALWAYS_ON, Settings
from podllm.engine.options import EngineOptions
from podllm.engine.start.device import Device, read_device
from podllm.fields.values import read_path
from podllm.models.files import is_mistral_format
from podllm.models.locate import ResolvedModel

logger = logging.getLogger(__name__)

# A batch is padded to the next size that has a graph: by up to 100% with one bit, 25% with three.
_SIGNIFICANT_BITS = {"fast": 1, "balanced": 3, "auto": 3}
# vLLM 0.32 has only the last. Later releases capture the first two, and keep their union there.
_GRAPH_SIZES = (
    "prefill_cudagraph_capture_token_sizes",
    "decode_cudagraph_capture_request_sizes",
    "cudagraph_capture_sizes",
)
_LOADING_OPTIONS = ("load_format", "safetensors_load_strategy", "model_loader_extra_config")
_COMPILING_OPTIONS = (
    *("compilation_config", "optimization_level", "performance_mode"),
    *("cudagraph_capture_sizes", "max_cudagraph_capture_size"),
)
_DECODE_GRAPHS_ONLY = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
# On such a card, reading such weights takes longer than launching the kernels that read them.
_LARGE_WEIGHTS, _MODEST_GPU = 14e9, 50 << 30


def apply_profile(
    engine: EngineOptions, config: Any, model: ResolvedModel, environ: Mapping[str, str]
) -> None:
    """Set what must be set before vLLM makes its configuration. `config` is the `ModelConfig`."""
    if not platforms.current_platform.is_cuda():
        return
    profile = engine.settings.startup_profile
    if profile == "auto":
        logger.info("STARTUP_PROFILE=auto %s.", _choose(engine, config, model, environ))
    elif profile == "fast" and _can_stream(engine, config, model):
        engine.override("load_format", "runai_streamer")
        engine.args.safetensors_load_strategy = None
        engine.automatic.discard("safetensors_load_strategy")


def may_run_eagerly(engine: EngineOptions) -> bool:
    """Whether the operator has left both compiling and CUDA graphs to podllm."""
    given = engine.given.keys() & ("enforce_eager", *_COMPILING_OPTIONS)
    return engine.settings.startup_profile == "auto" and not given


def _choose(
    engine: EngineOptions, config: Any, model: ResolvedModel, environ: Mapping[str, str]
) -> str:
    """Set how much is compiled and captured. Return what was chosen and why, for the log."""
    given = ["enforce_eager"] if engine.args.enforce_eager else []
    if given := given or sorted(engine.given.keys() & _COMPILING_OPTIONS):
        return f"leaves compiling and CUDA graphs to {engine.source(given[0])}"
    device = read_device()
    if device.is_mig_slice:
        cause, wants_graphs = "this GPU is a MIG slice, where both are slow", False
    elif gain := _why_compiling_pays(engine.settings, environ):
        return f"compiles the model and captures CUDA graphs, because {gain}"
    else:
        cause = "no volume would keep the result"
        wants_graphs = _gains_from_graphs(engine.args, config, model, device)
    # Endpoint forms send ENFORCE_EAGER=false untouched. It asks for graphs, not for compiling.
    if wants_graphs or not may_run_eagerly(engine):
        engine.override("compilation_config", _DECODE_GRAPHS_ONLY)
        return f"captures a few decode graphs and does not compile, because {cause}"
    engine.override("enforce_eager", True)
    return f"neither compiles nor captures CUDA graphs, because {cause}"


def _why_compiling_pays(settings: Settings, environ: Mapping[str, str]) -> str | None:
    if not (settings.load_balancer or environ.get("RUNPOD_WEBHOOK_GET_JOB")):
        return "this is no serverless worker"
    if environ.get(ALWAYS_ON):
        return "the endpoint has workers that are always on"
    # A baked model's folder, or the one that holds RunPod's model cache, goes with the container.
    base = read_path(settings.model_base_path or "/").resolve()
    folders = (base, *base.parents)[:-1]
    if any(os.path.ismount(folder) and os.access(folder, os.W_OK) for folder in folders):
        return f"{base} keeps the result"
    return None


def _gains_from_graphs(args: Namespace, config: Any, model: ResolvedModel, device: Device) -> bool:
    """Whether launching a decode step's kernels one by one would keep the GPU waiting."""
    is_plain = not (config.is_moe or config.is_hybrid or config.is_attention_free)
    has_extras = args.enable_lora or args.speculative_config or args.tensor_parallel_size > 1
    is_fast = device.memory > _MODEST_GPU or platforms.current_platform.has_device_capability(90)
    is_bound_by_weights = is_plain and not is_fast and model.weights_bytes >= _LARGE_WEIGHTS
    return config.runner_type == "generate" and bool(has_extras or not is_bound_by_weights)


def _can_stream(engine: EngineOptions, config: Any, model: ResolvedModel) -> bool:
    """Whether Run:ai's streamer fits. It reads a folder's every .safetensors file, and no other."""
    present = {file.name for file in Path(model.path).glob("*.safetensors")}
    return bool(
        find_spec("runai_model_streamer")
        and not engine.given.keys() & _LOADING_OPTIONS
        and not (engine.args.speculative_config or engine.args.spec_model)
        and not config.is_multimodal_model
        and config.quantization not in ("bitsandbytes", "torchao")
        and model.weights
        and all(name.endswith(".safetensors") and "/" not in name for name in model.weights)
        and not is_mistral_format(model.weights)
        and present <= model.weights.keys()
    )


def chooses_graph_sizes(args: Namespace) -> bool:
    """Whether the operator chose the graph sizes. Ask before vLLM fills in its own."""
    names = (*_GRAPH_SIZES, "compile_sizes")
    lists = (getattr(args.compilation_config, name, None) for name in names)
    return bool(
        args.cudagraph_capture_sizes or any(lists) or args.performance_mode == "interactivity"
    )


def thin_out_graphs(config: Any, engine: EngineOptions) -> None:
    """Capture fewer of the CUDA graphs that vLLM has planned, up to the same batch size."""
    is_uncompiled = "compilation_config" in engine.automatic
    bits = _SIGNIFICANT_BITS.get("fast" if is_uncompiled else engine.settings.startup_profile)
    compilation = config.compilation_config
    # With a draft model, the sizes are multiples of its length.
    if not bits or config.speculative_config:
        return
    kept: set[int] = set()
    for name in _GRAPH_SIZES:
        if sizes := getattr(compilation, name, None):
            kept.update(_fewer(sizes, bits, config.scheduler_config.max_num_seqs))
            setattr(compilation, name, [size for size in sizes if size in kept])


def _fewer(sizes: Sequence[int], bits: int, full_batch: int) -> list[int]:
    largest = (max(sizes), max((size for size in sizes if size <= full_batch), default=0))
    return [size for size in sizes if len(f"{size:b}".rstrip("0")) <= bits or size in largest]
