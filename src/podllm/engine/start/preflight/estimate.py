"""How much memory a model needs, from its metadata alone."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from podllm.engine.options import EngineOptions
from podllm.models.locate import ResolvedModel
from podllm.models.shape import Shape, kv_value_bytes


def estimate(engine: EngineOptions, model: Any, found: Sequence[ResolvedModel]) -> dict[str, int]:
    """Whatever cannot be worked out for this model is left out."""
    sizes = {}
    if weights := sum(resolved.weights_bytes for resolved in found):
        sizes["weights_bytes"] = weights
    context = engine.args.max_model_len if engine.args.max_model_len > 0 else model.max_model_len
    sizes["context_tokens"] = context
    with suppress(ValueError):
        shape = Shape.read(model.hf_text_config.to_dict())
        values = 0 if model.attn_type == "encoder_only" else shape.kv_values(context)
        width = kv_value_bytes(engine.args.kv_cache_dtype, model.dtype.itemsize)
        sizes["kv_cache_bytes"] = values * width
    return sizes
