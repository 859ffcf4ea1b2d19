"""`STARTUP_PROFILE`: how much of a GPU's speed is given up for a shorter start."""

from argparse import Namespace
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from vllm import platforms

from podllm.config import Settings
from podllm.engine.options import EngineOptions
from podllm.models.files import is_mistral_format
from podllm.models.locate import ResolvedModel

# A batch is padded to the next size that has a graph: by up to 100% with one bit, 25% with three.
_SIGNIFICANT_BITS = {"fast": 1, "balanced": 3}
# vLLM 0.32 has only the last. Later releases capture the first two, and keep their union there.
_GRAPH_SIZES = (
    "prefill_cudagraph_capture_token_sizes",
    "decode_cudagraph_capture_request_sizes",
    "cudagraph_capture_sizes",
)
_LOADING_OPTIONS = ("load_format", "safetensors_load_strategy", "model_loader_extra_config")


def apply_profile(engine: EngineOptions, config: Any, model: ResolvedModel) -> None:
    """Set what must be set before vLLM makes its configuration. `config` is the `ModelConfig`."""
    args, is_fast = engine.args, engine.settings.startup_profile == "fast"
    if is_fast and platforms.current_platform.is_cuda() and _can_stream(engine, config, model):
        engine.override("load_format", "runai_streamer")
        args.safetensors_load_strategy = None
        engine.automatic.discard("safetensors_load_strategy")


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
    lists = (getattr(args.compilation_config, name, None) for name in _GRAPH_SIZES)
    return bool(
        args.cudagraph_capture_sizes
        or any(lists)
        or args.compilation_config.compile_sizes
        or args.performance_mode == "interactivity"
    )


def thin_out_graphs(config: Any, settings: Settings) -> None:
    """Capture fewer of the CUDA graphs that vLLM has planned, up to the same batch size."""
    compilation, bits = config.compilation_config, _SIGNIFICANT_BITS.get(settings.startup_profile)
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
