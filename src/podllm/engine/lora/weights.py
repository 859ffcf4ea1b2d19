"""Whether an adapter's weights are safe to run, going by their values."""

from collections.abc import Collection
from typing import Any

# Far above a trained weight. An overflow leaves NaN in the KV cache, which spoils later jobs.
_LARGEST_WEIGHT = 1000


class UnfitAdapter(Exception):
    """Its message completes "The adapter ..."."""


def check_weights(layers: Collection[Any]) -> None:
    if not layers:
        raise UnfitAdapter("would do nothing: it has no LoRA weights.")
    for layer in layers:
        down, up, name = layer.lora_a, layer.lora_b, layer.module_name
        if down is None or up is None:
            raise UnfitAdapter(f"is incomplete: its {name} lacks lora_A or lora_B.")
        if down.shape[-2] != up.shape[-1]:
            raise UnfitAdapter(f"is damaged: lora_A and lora_B of its {name} differ in rank.")
        if not all(half.abs().max() <= _LARGEST_WEIGHT for half in (down, up * layer.scaling)):
            raise UnfitAdapter(
                f"is damaged: its {name} holds NaN, or a weight over {_LARGEST_WEIGHT}."
            )


def describe_failure(error: BaseException) -> str:
    if isinstance(error, UnfitAdapter):
        return str(error)
    return f"is not one that vLLM can load. {type(error).__name__}: {str(error)[:1000]}"
