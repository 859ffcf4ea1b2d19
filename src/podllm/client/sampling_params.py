"""Sampling parameters that come in layers, or in another library's configuration object."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import BaseModel

from podllm.config.aliases import TRANSFORMERS_NAMES, TRANSFORMERS_ONLY
from podllm.errors import InvalidRequest
from podllm.jobs.formats.openai.parameters import NATIVE_NAMES
from podllm.jobs.sampling import OTHER_NAMES
from podllm.jobs.structured import SPELLINGS

_SAME_SETTING = {
    **OTHER_NAMES,
    **dict.fromkeys(SPELLINGS, "structured_outputs"),
    **NATIVE_NAMES,
}


def not_overridden(defaults: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Return the defaults that `names` do not set, under any spelling."""
    taken = {_SAME_SETTING.get(name, name) for name in names}
    if "temperature" in taken:
        taken.add("do_sample")
    return {
        name: value
        for name, value in defaults.items()
        if _SAME_SETTING.get(name, name) not in taken
    }


def read_config(config: Any) -> dict[str, Any]:
    """Read the parameters of a dataclass, a pydantic model or Transformers' `GenerationConfig`."""
    if hasattr(config, "to_diff_dict"):
        return _from_transformers(config.to_diff_dict())
    if dataclasses.is_dataclass(config) and not isinstance(config, type):
        return dataclasses.asdict(config)
    if isinstance(config, BaseModel):
        return config.model_dump()
    raise InvalidRequest(
        "sampling_params must be a dict, a dataclass, a pydantic model or Transformers' "
        f"GenerationConfig, or a list with one per prompt, got {type(config).__name__}.",
        "sampling_params",
    )


def _from_transformers(changed: Mapping[str, Any]) -> dict[str, Any]:
    given = {
        TRANSFORMERS_NAMES.get(name, name): value
        for name, value in changed.items()
        if name not in TRANSFORMERS_ONLY and value is not None
    }
    given.setdefault("do_sample", False)
    if "max_new_tokens" in given:
        given.pop("max_length", None)
    if (beams := given.pop("num_beams", 1)) > 1:
        given |= {"use_beam_search": True, "best_of": beams}
    return given
