"""The offline load on `Generator` and on `podllm batch`, which share one loaded engine."""

import json
import tempfile
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks.conditions import Conditions
from benchmarks.contenders import engine_facts
from benchmarks.contenders.live_programs import given_conditions, serve_loads
from podllm import Generator
from podllm.batch.options import read_options
from podllm.batch.run import run_batch
from podllm.client import LocalEngine


def batch(conditions: Conditions, prompts: list[str], sampling: dict[str, Any]) -> int:
    with tempfile.TemporaryDirectory() as scratch:
        rows, results = Path(scratch, "rows.jsonl"), Path(scratch, "results.jsonl")
        rows.write_text("".join(json.dumps(prompt) + "\n" for prompt in prompts))
        flags = [f"--{name}={json.dumps(value)}" for name, value in sampling.items()]
        arguments = [str(rows), "--output", str(results), *flags]
        run_batch(read_options(arguments, {}, conditions.variables))
        return sum(json.loads(row)["usage"]["output"] for row in results.read_bytes().splitlines())


def main() -> None:
    conditions = given_conditions()
    with patch("podllm.client.local.CHILD_COMMAND", ("-m", engine_facts.__name__)):
        engine = LocalEngine({"model_name": conditions.model, **conditions.options})
    with (
        patch("podllm.client.generator.LocalEngine", return_value=engine),
        patch("podllm.batch.run.LocalEngine", return_value=nullcontext(engine)),
        Generator(conditions.model) as llm,
    ):

        def generate(prompts: list[str], sampling: dict[str, Any]) -> int:
            return sum(len(samples[0].token_ids) for samples in llm.generate(prompts, **sampling))

        facts = json.loads(engine_facts.facts_file(engine.socket_path).read_text())
        serve_loads({"generator": generate, "batch": partial(batch, conditions)}, facts)


if __name__ == "__main__":
    main()
