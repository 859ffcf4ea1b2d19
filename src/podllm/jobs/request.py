"""The one form that a job of either format is read into."""

from dataclasses import dataclass
from typing import Any

from podllm.jobs.samples import SamplePlan


@dataclass(frozen=True)
class Request:
    """What the limits and the default system prompt apply to. Each format adds its own fields."""

    route: str | None
    """The route of vLLM's that answers it, or None where the engine does so directly."""
    fields: dict[str, Any]
    """All that the engine is given, by name. For a route this is the body."""
    prompt_field: str
    prompts: list[Any]
    """Each text, list of token ids or list of messages."""
    keep_last: int | None
    """The most tokens that a prompt keeps, if it is to be truncated."""
    samples: SamplePlan
