"""The ways in which a config.json says what kind each layer is, and what a recurrent one keeps."""

import re
from collections.abc import Mapping
from typing import Any

ModelConfig = Mapping[str, Any]

FULL, SLIDING, CHUNKED = "full_attention", "sliding_attention", "chunked_attention"
RECURRENT, HYBRID, FEED_FORWARD = "linear_attention", "hybrid", "mlp"
_KINDS = {
    **{kind: kind for kind in (FULL, SLIDING, CHUNKED, RECURRENT, HYBRID, FEED_FORWARD)},
    **dict.fromkeys(("attention", "indexed_attention", "deepseek_sparse_attention", "*"), FULL),
    **dict.fromkeys(("mamba", "conv", "M"), RECURRENT),
    **dict.fromkeys(("moe", "E", "-"), FEED_FORWARD),
}
_EVERY_LAYER = dict.fromkeys(("mamba", "mamba2", "falcon_mamba"), RECURRENT) | {"falcon_h1": HYBRID}
_PERIODS = {
    "full_attention_interval": RECURRENT,
    "layer_group_size": RECURRENT,
    "sliding_window_pattern": SLIDING,
    "no_rope_layer_interval": CHUNKED,
}
"""Each gives the length of a run that ends in full attention, and has this kind before that."""
_ABOUT_ATTENTION = re.compile("att(n|ention)|swa|window|pattern|layer|block|compress")
_ABOUT_OTHER_PARTS = re.compile("mlp|moe|ffn|rope|expert|activation|vision|feature|cross|target")


def layer_kinds(config: ModelConfig, count: int | None) -> tuple[list[str], list[str]]:
    """Return each layer's kind, and what was not understood. That counts as full attention."""
    for key in "layer_types", "layers_block_type", "hybrid_override_pattern":
        if listed := config.get(key):
            unknown = [f"{kind!r} in {key}" for kind in sorted(set(listed) - _KINDS.keys())]
            return [_KINDS.get(kind, FULL) for kind in listed], unknown
    if not count:
        raise ValueError("it gives no num_hidden_layers")
    if kinds := _described_kinds(config, range(count)):
        return kinds, []
    unknown = [
        key
        for key, value in config.items()
        if _ABOUT_ATTENTION.search(key) and not _ABOUT_OTHER_PARTS.search(key)
        if value and (isinstance(value, list) or (isinstance(value, str) and "pattern" in key))
    ]
    first_sliding = count if unknown else config.get("max_window_layers", 0)
    return [SLIDING if index >= first_sliding else FULL for index in range(count)], unknown


def _described_kinds(config: ModelConfig, layers: range) -> list[str] | None:
    if kind := _EVERY_LAYER.get(config.get("model_type", "")):
        return [kind for _ in layers]
    if blocks := config.get("block_configs"):
        attentions = (block["attention"] for block in blocks)
        return [FULL if one.get("n_heads_in_group") else FEED_FORWARD for one in attentions]
    if flags := config.get("hybrid_layer_pattern"):
        return [SLIDING if flag else FULL for flag in flags]
    if linear := config.get("linear_attn_config"):
        return [RECURRENT if index + 1 in linear["kda_layers"] else FULL for index in layers]
    if full := config.get("full_attn_idxs"):
        return [FULL if index in full else RECURRENT for index in layers]
    if period := config.get("attn_layer_period"):
        offset = config.get("attn_layer_offset", 0)
        return [FULL if index % period == offset else RECURRENT for index in layers]
    for key, others in _PERIODS.items():
        if isinstance(period := config.get(key), int):
            return [others if (index + 1) % period else FULL for index in layers]
    return None


def state_bytes(config: ModelConfig, width: int, dtype: str) -> int:
    """What one recurrent layer keeps for a sequence: a convolution's last inputs, and a matrix.

    `width` is the bytes of the model's numbers. Returns 0 for a kind that is not known.
    """

    def first(*keys: str) -> Any:
        return next((config[key] for key in keys if key in config), 0)

    if dtype == "auto":
        dtype = first("mamba_ssm_dtype", "mamba_ssm_cache_dtype") or "auto"
    if kda := config.get("linear_attn_config"):
        inner = kda["num_heads"] * kda["head_dim"]
        channels, kernel, depth = 3 * inner, kda["short_conv_kernel_size"], kda["head_dim"]
        dtype = dtype.replace("auto", "float32")
    elif heads := config.get("linear_num_value_heads"):  # Gated DeltaNet.
        inner, depth = heads * config["linear_value_head_dim"], config["linear_key_head_dim"]
        channels = inner + 2 * config["linear_num_key_heads"] * depth
        kernel = config["linear_conv_kernel_dim"]
    elif depth := first("mamba_d_state", "ssm_state_size", "state_size"):
        inner = first("mamba_d_ssm") or first("mamba_num_heads") * first("mamba_head_dim")
        inner = inner or first("mamba_expand", "expand") * config["hidden_size"]
        channels = inner + 2 * first("mamba_n_groups", "mamba_ngroups", "n_groups") * depth
        kernel = first("mamba_d_conv", "conv_kernel")
    elif kernel := config.get("conv_L_cache"):
        channels, inner = config["hidden_size"], 0
    else:
        return 0
    matrix_width = {"float32": 4, "auto": width}.get(dtype, 2)
    return int(channels * (kernel - 1) * width + inner * depth * matrix_width)
