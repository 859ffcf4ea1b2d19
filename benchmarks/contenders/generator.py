"""The offline load on a local `podllm.Generator`."""

from typing import Any

from benchmarks.conditions import Conditions
from benchmarks.contenders.program import as_program
from benchmarks.loads import Figures, time_offline_load
from podllm import Generator


def measure(conditions: Conditions) -> Figures:
    with Generator(conditions.model, **conditions.options) as llm:

        def count_generated(prompts: list[str], sampling: dict[str, Any]) -> int:
            results = llm.generate(prompts, **sampling)
            return sum(len(samples[0].token_ids) for samples in results)

        return time_offline_load(count_generated, conditions.scale)


if __name__ == "__main__":
    as_program(measure)
