"""What a model's configuration says about its KV cache. `podllm check` and `plan` both use it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from podllm.errors import StartupError

ModelConfig = Mapping[str, Any]

_TEXT_PARTS = ("thinker_config", "text_config", "llm_config", "language_config")
_SPELLINGS = {
    "layers": ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers"),
    "heads": ("num_attention_heads", "n_head", "n_heads", "decoder_attention_heads"),
    "kv_heads": ("num_key_value_heads", "n_kv_heads", "num_kv_heads", "multi_query_group_num"),
    "width": ("hidden_size", "n_embd", "d_model", "dim"),
    "context": (
        *("max_position_embeddings", "n_positions", "max_seq_len", "seq_length"),
        *("max_target_positions", "model_max_length"),
    ),
}
_SEVEN_B = {"num_hidden_layers": 32, "num_attention_heads": 32, "hidden_size": 4096}
# What these families' files leave out, because Transformers fills it in.
_IMPLIED: dict[str, ModelConfig] = {
    "llama": _SEVEN_B,
    "mistral": {**_SEVEN_B, "num_key_value_heads": 8},
    "cohere2": {"sliding_window_pattern": 4},
    "gemma2": {"sliding_window_pattern": 2},
    "gemma3_text": {
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "sliding_window_pattern": 6,
        "max_position_embeddings": 131_072,
    },
    "qwen3_next": {"full_attention_interval": 4},
}
_ATTENTION_FREE = ("mamba", "mamba2", "falcon_mamba")
_FULL, _SLIDING, _RECURRENT = "full_attention", "sliding_attention", "linear_attention"
_NO_CACHE = (_RECURRENT, "mamba", "conv", "mlp", "moe")


class CannotSize(StartupError):
    """The model may well run, but its size cannot be worked out here."""


@dataclass(frozen=True)
class AttentionLayer:
    kv_heads: int
    values_per_head: int
    """A key and a value, or latent attention's one compressed vector."""
    window: int | None


@dataclass(frozen=True)
class Shape:
    config: ModelConfig
    """The language model's keys, laid over the rest of the file."""
    heads: int
    kv_heads: int
    layers: tuple[AttentionLayer, ...]
    """Only those that keep a KV cache."""
    has_recurrent_state: bool

    @classmethod
    def read(cls, whole: ModelConfig) -> Self:
        """Read a config.json. Raises `ValueError` where it does not say enough."""
        config = _flatten(whole)
        family = str(config.get("model_type"))
        if family in _ATTENTION_FREE:
            return cls(config, 0, 0, (), has_recurrent_state=True)
        try:
            kinds, heads = _layer_kinds(config), _number(config, "heads")
            # An encoder reads its input in one pass, and keeps nothing.
            is_encoder = "bert" in family or family == "mpnet"
            own_caches = 0 if is_encoder else len(kinds) - config.get("num_kv_shared_layers", 0)
            layers = tuple(
                _layer(config, index, kind)
                for index, kind in enumerate(kinds[:own_caches])
                if kind not in _NO_CACHE
            )
        except (TypeError, AttributeError, LookupError, ZeroDivisionError) as error:
            raise ValueError(f"its layers are described in an unknown way: {error}") from None
        return cls(config, heads, _kv_heads(config), layers, any(k in _NO_CACHE for k in kinds))

    @property
    def longest_context(self) -> int | None:
        length = _find(self.config, "context")
        rope = self.config.get("rope_scaling") or self.config.get("rope_parameters") or {}
        if length and rope.get("rope_type", rope.get("type")) in ("linear", "dynamic", "yarn"):
            original = rope.get("original_max_position_embeddings", length)
            return max(length, int(original * rope.get("factor", 1)))
        return length

    def kv_values(self, tokens: int, *, split: int = 1, in_flight: int = 0) -> int:
        """The numbers that one sequence keeps on each GPU of a tensor-parallel `split`.

        A GPU holds whole heads, so a split beyond the KV heads, and any split of latent attention,
        copies the cache. While a prompt is read, a window also holds the tokens `in_flight`.
        """
        return sum(
            max(layer.kv_heads // split, 1)
            * layer.values_per_head
            * (min(tokens, layer.window + in_flight) if layer.window else tokens)
            for layer in self.layers
        )


def kv_value_bytes(cache_dtype: str, model_bytes: int) -> int:
    return 1 if cache_dtype.startswith(("fp8", "int8")) else model_bytes


def _flatten(config: ModelConfig) -> ModelConfig:
    flat = {key: value for key, value in config.items() if value is not None}
    for name in _TEXT_PARTS:
        if isinstance(part := flat.pop(name, None), dict):
            flat |= {key: value for key, value in part.items() if value is not None}
    return {**_IMPLIED.get(str(flat.get("model_type")), {}), **flat}


def _find(config: ModelConfig, what: str) -> int | None:
    values = map(config.get, _SPELLINGS[what])
    return next((value for value in values if type(value) is int and value > 0), None)


def _number(config: ModelConfig, what: str) -> int:
    if number := _find(config, what):
        return number
    raise ValueError(f"it gives no {_SPELLINGS[what][0]}")


def _kv_heads(config: ModelConfig) -> int:
    if config.get("multi_query") and not config.get("new_decoder_architecture"):
        return 1
    return _find(config, "kv_heads") or _number(config, "heads")


def _layer_kinds(config: ModelConfig) -> list[str]:
    if listed := config.get("layer_types") or config.get("layers_block_type"):
        return list(listed)
    if letters := config.get("hybrid_override_pattern"):
        return [_FULL if letter == "*" else _RECURRENT for letter in letters]
    count = _number(config, "layers")

    def every(period: int, offset: int, others: str) -> list[str]:
        return [_FULL if index % period == offset else others for index in range(count)]

    if period := config.get("attn_layer_period"):
        return every(period, config.get("attn_layer_offset", 0), _RECURRENT)
    if period := config.get("full_attention_interval"):
        return every(period, period - 1, _RECURRENT)
    if isinstance(period := config.get("sliding_window_pattern"), int):
        return every(period, period - 1, _SLIDING)
    first_sliding = config.get("max_window_layers", 0)
    return [_SLIDING if index >= first_sliding else _FULL for index in range(count)]


def _layer(config: ModelConfig, index: int, kind: str) -> AttentionLayer:
    window = config.get("sliding_window")
    if kind != _SLIDING or type(window) is not int or config.get("use_sliding_window") is False:
        window = None
    if rank := config.get("kv_lora_rank"):
        return AttentionLayer(1, int(rank + config.get("qk_rope_head_dim", 0)), window)

    changes = {int(key): own for key, own in config.get("per_layer_config", {}).items()}
    config = {**config, **changes.get(index, {})}
    kv_heads = _kv_heads(config)
    size = config.get("head_dim") or _number(config, "width") // _number(config, "heads")
    if kind == _FULL:  # Gemma 4 gives these layers other heads.
        size = config.get("global_head_dim", size)
        if config.get("attention_k_eq_v"):
            kv_heads = config.get("num_global_key_value_heads", kv_heads)
    return AttentionLayer(kv_heads, int(size + config.get("v_head_dim", size)), window)
