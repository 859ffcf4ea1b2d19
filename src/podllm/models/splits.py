"""The tensor-parallel sizes that a model allows, from its configuration alone.

Each `config` is config.json, with the keys of its `text_config` laid over the rest.
"""

import re
from collections.abc import Iterator
from contextlib import suppress

from podllm.models.layers import ModelConfig
from podllm.models.quantization import stored_quantization

_SIGNS_OF_EXPERTS = ("moe_intermediate_size", "num_experts", "num_local_experts")
_FINEST_EXPERT_GROUP = 32


def automatic_split(
    heads: int, kv_heads: int, config: ModelConfig, gpus: int, *, expert_parallel: bool = False
) -> int:
    """The largest size, up to `gpus`, that the model allows."""
    width = config.get("intermediate_size")
    sizes = (
        size
        for size in range(1, gpus + 1)
        if not why_not_split(heads, kv_heads, config, size, expert_parallel=expert_parallel)
        # Most models also need this.
        and not (isinstance(width, int) and width % size)
    )
    return max(sizes, default=1)


def why_not_split(
    heads: int, kv_heads: int, config: ModelConfig, size: int, *, expert_parallel: bool = False
) -> str | None:
    """What vLLM would reject about this size, as the words that follow "which"."""
    if heads % size or (kv_heads % size and size % kv_heads):
        return (
            f"does not divide this model's {heads} attention heads and {kv_heads} key-value heads"
        )
    quantization = stored_quantization(config)
    for module, width in _row_parallel_layers(heads, config):
        is_expert = ".experts." in module
        group = 0
        with suppress(AttributeError, TypeError, ValueError, re.error):  # A form that is not known.
            group = _group_size(quantization, module, is_expert)
        # Under expert parallelism each expert stays whole, on one GPU.
        if not group or width % group or (is_expert and expert_parallel):
            continue
        if width % (size * group):
            cure = " (ENABLE_EXPERT_PARALLEL=true keeps them whole)" if is_expert else ""
            part = "experts" if is_expert else module.split(".", 2)[2]
            return (
                f"cuts through the quantization groups of this model's {part}{cure}: "
                f"a width of {width} holds {width // group} groups of {group}"
            )
    return None


def _row_parallel_layers(heads: int, config: ModelConfig) -> Iterator[tuple[str, int]]:
    """One of each kind of layer whose input is divided among the GPUs, with that input's width."""

    def number(name: str) -> int:
        value = config.get(name)
        return value if isinstance(value, int) else 0

    last = f"layers.{number('num_hidden_layers') - 1}"
    head = number("v_head_dim") or number("head_dim") or number("hidden_size") // max(heads, 1)
    yield f"{last}.self_attn.o_proj", heads * head
    if not any(map(config.get, _SIGNS_OF_EXPERTS)):
        yield f"{last}.mlp.down_proj", number("intermediate_size")
        return
    expert = number("moe_intermediate_size") or number("intermediate_size")
    yield f"{last}.mlp.experts.0.down_proj", expert
    yield f"{last}.mlp.shared_expert.down_proj", number("shared_expert_intermediate_size")
    yield f"{last}.mlp.shared_experts.down_proj", expert * number("n_shared_experts")
    if number("first_k_dense_replace"):
        yield "layers.0.mlp.down_proj", number("intermediate_size")


def _group_size(quantization: ModelConfig, module: str, is_expert: bool) -> int:
    """How many of a layer's inputs share a scale and must stay on one GPU; 0 for no such groups."""
    if _is_left_unquantized(quantization, module):
        return 0
    if schemes := quantization.get("config_groups"):
        weights = [scheme.get("weights") or {} for scheme in schemes.values()]
        if is_expert and any(
            one.get("num_bits") == 4 and one.get("type") == "float" for one in weights
        ):
            return 0  # Some kernels pad FP4 experts.
        return min(_group_in(one, "block_structure") for one in weights)
    group = _group_in(quantization, "weight_block_size")
    # For AWQ, GPTQ and FP8 experts, vLLM divides the groups as it loads them.
    return min(group, _FINEST_EXPERT_GROUP) if is_expert else group


def _group_in(scheme: ModelConfig, block_key: str) -> int:
    size = scheme.get("group_size") or (scheme.get(block_key) or [0])[-1]
    return max(size, 0) if isinstance(size, int) else 0


def _is_left_unquantized(quantization: ModelConfig, module: str) -> bool:
    name = f"model.{module}"
    for key in ("ignore", "ignored_layers", "modules_to_not_convert", "dynamic"):
        for entry in quantization.get(key) or ():
            if entry.startswith(("re:", "-:")):
                if re.match(entry.partition(":")[2], name):
                    return True
            elif f".{entry.strip('.')}." in f".{name}." or entry.endswith(f"model.{module}"):
                return True
    return False
