"""`ROPE_SCALING` and `ROPE_THETA`, as overrides of the model's own configuration."""

import math
from typing import Any

from podllm.config import Config
from podllm.fields.values import json_or_text, read_object


def read_rope(config: Config) -> dict[str, Any]:
    """The rotary parameters that are to change."""
    changes = config.read("rope_scaling", _scaling) or {}
    return changes | (config.read("rope_theta", _theta) or {})


def _theta(text: str) -> dict[str, float]:
    if not _is_positive(json_or_text(text)):
        raise ValueError("a number above 0")
    return {"rope_theta": float(text)}


def _scaling(text: str) -> dict[str, Any]:
    changes = read_object(text)
    if "type" in changes:
        changes.setdefault("rope_type", changes.pop("type"))
    if not _is_positive(changes.get("factor", 1)):
        raise ValueError('JSON with a positive factor, such as {"rope_type": "yarn", "factor": 4}')
    return changes


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < math.inf


def with_rope(overrides: dict[str, Any], changes: dict[str, Any], model: Any) -> dict[str, Any]:
    """Add the changes to `hf_overrides`. Raises `ValueError` where they cannot apply.

    An override replaces all of `rope_parameters`, so it must repeat the model's own.
    """
    config = model.hf_text_config
    own = getattr(config, "rope_parameters", None)
    if not own:
        raise ValueError("this model has no rotary position embedding")
    # Models that mix kinds of layer scale only those that see the whole context.
    by_layer = "full_attention" in own
    merged = {**(own["full_attention"] if by_layer else own), **changes}
    kind = merged.get("rope_type", "default")
    if "factor" in changes and kind == "default":
        raise ValueError("a factor needs a rope_type, such as yarn")
    if "factor" not in merged and kind in ("yarn", "linear", "llama3"):
        raise ValueError(f"{kind} needs a factor")
    update: dict[str, Any] = {
        "rope_parameters": {**own, "full_attention": merged} if by_layer else merged
    }
    if kind == "yarn" and "factor" in changes:
        length = config.max_position_embeddings
        original = merged.setdefault("original_max_position_embeddings", length)
        update["max_position_embeddings"] = int(original * merged["factor"])

    place = next((key for key, part in vars(model.hf_config).items() if part is config), None)
    if place:
        return {**overrides, place: _under(overrides.get(place, {}), update)}
    return _under(overrides, update)


def _under(overrides: dict[str, Any], update: dict[str, Any]) -> dict[str, Any]:
    return {**update, **overrides, "rope_parameters": update["rope_parameters"]}
