"""What every contender is given alike."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from tests.support.servers import layout_flags

ROUND_TRIP_S = 0.04
USUAL_BATCH = 30
HANG_TIMEOUT_S = 3600  # Only there to end a hang, even of a large model's start.


@dataclass(frozen=True)
class Conditions:
    model: str
    options: Mapping[str, str]
    """vLLM's engine options, by their Python names."""
    scale: float
    """The share of each load that is run."""

    @property
    def flags(self) -> list[str]:
        """The model and options for vLLM's own parser."""
        flags = ["--model", self.model, *layout_flags()]
        for name, value in self.options.items():
            flag = name.replace("_", "-")
            flags += {"true": [f"--{flag}"], "false": [f"--no-{flag}"]}.get(
                value.lower(), [f"--{flag}", value]
            )
        return flags

    @property
    def variables(self) -> dict[str, str]:
        """The model and options as podllm's settings."""
        options = {name.upper(): value for name, value in self.options.items()}
        return {"MODEL_NAME": self.model, **options}

    def with_options(self, **options: str) -> "Conditions":
        """Those given on the command line win."""
        return replace(self, options={**options, **self.options})

    def with_room_for(self, jobs: int) -> "Conditions":
        return self.with_options(max_num_seqs=str(jobs))
