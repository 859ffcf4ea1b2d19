"""The offline load on vLLM's own `LLM.generate`."""

from vllm import LLM, EngineArgs, SamplingParams

from benchmarks.conditions import Conditions
from benchmarks.contenders.engine_arguments import engine_arguments
from benchmarks.contenders.program import as_program
from benchmarks.loads import Figures, time_offline_load


def measure(conditions: Conditions) -> Figures:
    llm = LLM.from_engine_args(EngineArgs.from_cli_args(engine_arguments(conditions)))

    def count_generated(prompts: list[str], sampling: dict[str, int]) -> int:
        results = llm.generate(prompts, SamplingParams(**sampling), use_tqdm=False)
        return sum(len(result.outputs[0].token_ids) for result in results)

    return time_offline_load(count_generated, conditions.scale)


if __name__ == "__main__":
    as_program(measure)
