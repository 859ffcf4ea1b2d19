"""The offline load on vLLM's own `LLM.generate`."""

from vllm import LLM, EngineArgs, SamplingParams

from benchmarks.contenders.engine_arguments import engine_arguments
from benchmarks.contenders.engine_facts import facts_of
from benchmarks.contenders.live_programs import given_conditions, serve_loads


def main() -> None:
    llm = LLM.from_engine_args(EngineArgs.from_cli_args(engine_arguments(given_conditions())))

    def generate(prompts: list[str], sampling: dict[str, int]) -> int:
        results = llm.generate(prompts, SamplingParams(**sampling), use_tqdm=False)
        return sum(len(result.outputs[0].token_ids) for result in results)

    serve_loads({"llm": generate}, facts_of(llm.llm_engine.vllm_config))


if __name__ == "__main__":
    main()
