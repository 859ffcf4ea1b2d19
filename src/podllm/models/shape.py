"""What a model's configuration says about its cache. `podllm check` and `plan` both use it."""

from collections import Counter
from dataclasses import dataclass
from math import ceil
from typing import Self

from podllm.errors import StartupError
from podllm.models import layers as kinds
from podllm.models.layers import ModelConfig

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
    "gemma4_text": {"sliding_window_pattern": 6},
    "llama4_text": {"no_rope_layer_interval": 4},
    "nemotron_h": {"mamba_ssm_cache_dtype": "float32"},
    "qwen3_next": {"full_attention_interval": 4},
}
_BLOCK_TOKENS = 64
_STATES_A_SEQUENCE = 3
"""vLLM sets these aside: the running state, and two for the prefix cache."""


class CannotSize(StartupError):
    """The model may well run, but its size cannot be worked out here."""


@dataclass(frozen=True)
class AttentionLayer:
    kv_heads: int
    bytes_per_head: int
    """Of a token's key and value, or of latent attention's one compressed vector."""
    window: int | None

    def token_bytes(self, split: int) -> int:
        """A GPU holds whole heads, so a split beyond the KV heads copies the cache."""
        return max(self.kv_heads // split, 1) * self.bytes_per_head


@dataclass(frozen=True)
class Shape:
    config: ModelConfig
    """The language model's keys, laid over the rest of the file."""
    heads: int
    kv_heads: int
    layers: tuple[AttentionLayer, ...]
    """Only those that keep a KV cache."""
    recurrent_layers: int = 0
    state_bytes: int = 0
    """Of one recurrent layer. It is 0 for a kind that is not known."""
    unknown: tuple[str, ...] = ()
    """Descriptions of layers that were not understood. Such layers count as full attention."""

    @classmethod
    def read(
        cls, whole: ModelConfig, width: int = 2, kv_dtype: str = "auto", state_dtype: str = "auto"
    ) -> Self:
        """Read a config.json, for numbers of `width` bytes. Raises `ValueError` if it cannot."""
        config = flatten(whole)
        family = str(config.get("model_type"))
        kv_width = 1 if kv_dtype.startswith(("fp8", "int8")) else width
        try:
            if family == "deepseek_v4":
                return cls(config, _number(config, "heads"), 1, _compressed_layers(config))
            listed, unknown = kinds.layer_kinds(config, _find(config, "layers"))
            # An encoder reads its input in one pass, and keeps nothing.
            is_encoder = "bert" in family or family == "mpnet"
            own_caches = 0 if is_encoder else len(listed) - config.get("num_kv_shared_layers", 0)
            layers = tuple(
                _layer(config, index, kind, kv_width)
                for index, kind in enumerate(listed[:own_caches])
                if kind not in (kinds.RECURRENT, kinds.FEED_FORWARD)
            )
            recurrent = sum(kind in (kinds.RECURRENT, kinds.HYBRID) for kind in listed)
            state = recurrent and kinds.state_bytes(config, width, state_dtype)
        except (TypeError, AttributeError, LookupError, ZeroDivisionError) as error:
            raise ValueError(f"its layers are described in an unknown way: {error}") from None
        heads = (_number(config, "heads"), _kv_heads(config)) if layers or is_encoder else (0, 0)
        return cls(config, *heads, layers, recurrent, state, tuple(unknown))

    @property
    def longest_context(self) -> int | None:
        length = _find(self.config, "context")
        rope = self.config.get("rope_scaling") or self.config.get("rope_parameters") or {}
        if length and rope.get("rope_type", rope.get("type")) in ("linear", "dynamic", "yarn"):
            original = rope.get("original_max_position_embeddings", length)
            return max(length, int(original * rope.get("factor", 1)))
        return length

    def cache_bytes(self, tokens: int, *, split: int = 1, in_flight: int = 0) -> int:
        """What vLLM sets aside for one sequence, on each GPU of a tensor-parallel `split`.

        While a prompt is read, a window also holds the tokens `in_flight`.
        """
        group, windows = self._group_size(), Counter(layer.window for layer in self.layers)
        block_tokens, block_bytes = self.block(split)
        tokens = ceil(tokens / block_tokens) * block_tokens
        total: float = _STATES_A_SEQUENCE * ceil(self.recurrent_layers / group) * block_bytes
        for layer in self.layers:
            count, kept = windows[layer.window], min(tokens, (layer.window or tokens) + in_flight)
            total += layer.token_bytes(split) * kept * ceil(count / group) * group / count
        return round(total)

    def block(self, split: int = 1) -> tuple[int, int]:
        """The tokens and bytes of a block that holds a state. Attention uses the same blocks."""
        token = max((layer.token_bytes(split) for layer in self.layers), default=1)
        tokens = ceil(self.state_bytes / split / token / _BLOCK_TOKENS) * _BLOCK_TOKENS
        return tokens or 1, tokens * token * self._group_size()

    def _group_size(self) -> int:
        """vLLM puts the layers of each kind in groups of one size, and pads the last."""
        counts = [*Counter(layer.window for layer in self.layers).values(), self.recurrent_layers]
        fewest, most = min(filter(None, counts), default=1), max(*counts, 1)
        return most if most < fewest * 1.5 else fewest


def flatten(config: ModelConfig) -> ModelConfig:
    """Lay the language model's keys over the rest, and fill in what its family implies."""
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


def _layer(config: ModelConfig, index: int, kind: str, width: int) -> AttentionLayer:
    window = config.get("attention_chunk_size" if kind == kinds.CHUNKED else "sliding_window")
    is_local = kind in (kinds.SLIDING, kinds.CHUNKED) and type(window) is int and window > 0
    if not is_local or config.get("use_sliding_window") is False:
        window = None
    if rank := config.get("kv_lora_rank"):
        latent = (rank + config.get("qk_rope_head_dim", 0)) * width
        return AttentionLayer(1, int(latent + _index_bytes(config)), window)

    changes = {int(key): own for key, own in config.get("per_layer_config", {}).items()}
    config = {**config, **changes.get(index, {})}
    if kind == kinds.SLIDING:  # MiMo gives these layers other heads.
        config |= {key[4:]: value for key, value in config.items() if key.startswith("swa_")}
    kv_heads = _kv_heads(config)
    if blocks := config.get("block_configs"):
        kv_heads = _number(config, "heads") // blocks[index]["attention"]["n_heads_in_group"]
    size = config.get("head_dim") or _number(config, "width") // _number(config, "heads")
    if kind == kinds.FULL:  # So does Gemma 4 with these.
        size = config.get("global_head_dim", size)
        if config.get("attention_k_eq_v"):
            kv_heads = config.get("num_global_key_value_heads", kv_heads)
    return AttentionLayer(kv_heads, int(size + config.get("v_head_dim", size)) * width, window)


def _index_bytes(config: ModelConfig) -> int:
    """A token's key in sparse attention's index, which is in FP8 and has a scale."""
    return int(config.get("index_head_dim", 128) + 4) if config.get("index_topk") else 0


def _compressed_layers(config: ModelConfig) -> tuple[AttentionLayer, ...]:
    """DeepSeek V4's cache as two layers: the compressed tokens, and those that wait for that."""
    rates = config.get("compress_rates", {})
    ratios = config.get("compress_ratios") or [rates.get(kind) for kind in config["layer_types"]]
    entry = config["head_dim"] + 72  # In FP8, but for its rotary part and its scales.
    token = sum((entry + _index_bytes(config) * (one == 4)) / one for one in ratios if one)
    # A block that holds 256 compressed tokens holds 2.5 of the others, most of them in float32.
    return AttentionLayer(1, ceil(token), None), AttentionLayer(1, ceil(token * 106), 64)
