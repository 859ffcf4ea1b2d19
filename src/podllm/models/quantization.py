"""How a model's weights are stored, read from its config.json as vLLM reads it."""

from podllm.models.layers import ModelConfig
from podllm.models.shape import flatten

MLX = "mlx"


def stored_quantization(config: ModelConfig) -> ModelConfig:
    """The part that describes the quantization. It is empty for plain weights."""
    flat = flatten(config)
    stored = flat.get("quantization_config") or flat.get("compression_config")
    return stored if isinstance(stored, dict) else {}


def stored_method(config: ModelConfig) -> str:
    """vLLM's name for the method, `MLX`, or nothing for plain weights."""
    if method := stored_quantization(config).get("quant_method"):
        return str(method).lower().replace("compressed_tensors", "compressed-tensors")
    own = config.get("quantization")
    return MLX if isinstance(own, dict) and "bits" in own else ""
