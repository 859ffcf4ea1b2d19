"""Formats of weights that the installed vLLM cannot read."""

from collections.abc import Sequence
from typing import get_args

from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS

from podllm.engine.options import EngineOptions
from podllm.fields.names import hint
from podllm.models.locate import ResolvedModel
from podllm.models.quantization import MLX, stored_method

_PLUGINS = {"gguf": "vllm-gguf-plugin", "bitsandbytes": "vllm-bnb-plugin"}


def check_formats(engine: EngineOptions, found: Sequence[ResolvedModel]) -> None:
    args = engine.args
    uses = [(str(one.ref), "gguf" if one.is_gguf else stored_method(one.config)) for one in found]
    uses += [(engine.source(name), getattr(args, name)) for name in ("quantization", "load_format")]
    for user, method in uses:
        if method in _PLUGINS and method not in QUANTIZATION_METHODS:
            engine.findings.error(
                f"{user} needs vLLM's {method} plugin, which is not installed. Add "
                f"{_PLUGINS[method]} to the image, or use an AWQ, GPTQ or FP8 copy of the model."
            )
        elif method == MLX:
            engine.findings.error(
                f"{user} has MLX weights, which are for Apple's chips and which vLLM cannot load. "
                "Use the original model, or an AWQ, GPTQ or FP8 copy of it."
            )
    if args.quantization not in (None, *_PLUGINS, *QUANTIZATION_METHODS):
        engine.findings.error(
            f"{engine.source('quantization')} is {args.quantization!r}, which vLLM does not have."
            f"{hint(args.quantization, QUANTIZATION_METHODS)} Unset, it is read from the model."
        )
    if args.load_format not in ("auto", *_PLUGINS):
        _check_load_format(engine)


def _check_load_format(engine: EngineOptions) -> None:
    from vllm.config import LoadConfig
    from vllm.model_executor.model_loader import LoadFormats, get_model_loader

    if engine.args.load_format not in (known := get_args(LoadFormats)):
        try:
            get_model_loader(LoadConfig(load_format=engine.args.load_format))  # A plugin's, maybe.
        except ValueError:
            engine.findings.error(engine.given["load_format"].refusal(f"one of {', '.join(known)}"))
