"""`make bench-sparse`: sparse attention beside dense. See docs/development/benchmarks.md."""

import argparse
import math
import os
import random
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from tokenizers import Tokenizer

from benchmarks.__main__ import PAGE
from benchmarks.conditions import Conditions
from benchmarks.loads import Figures
from benchmarks.report import (
    ABSENT,
    Results,
    describe_machine,
    number,
    replace_section,
    table,
    times,
)
from benchmarks.rounds import take_turns
from builder.tools import nvidia_gpus
from tests.support.jobs import run
from tests.support.models import SMOL, VOCABULARY, fast_dtype, make_fast_model
from tests.support.servers import serve

SMOL_TOKENS, RANDOM_TOKENS, MIN_TOKENS = 8000, 32_000, 4096
DEPTHS = (0.1, 0.3, 0.5, 0.7, 0.9)
SPARSE = {"USE_MINFERENCE": "true", "MINFERENCE_MIN_TOKENS": str(MIN_TOKENS)}
CONTENDERS = {"dense": {"USE_MINFERENCE": "false"}, "sparse": SPARSE}
FIRST_TOKEN, DENSITY = "first token, s", "attention computed, %"
PASSKEYS = f"passkeys found, of {len(DEPTHS)}"


def real_text(tokenizer: Tokenizer) -> list[int]:
    """From the Python Language Reference, by the Python Software Foundation."""
    text = " ".join((topics["types"] + topics["specialnames"]).split())
    return list(tokenizer.encode(text).ids[:SMOL_TOKENS])


def hide_passkey(tokenizer: Tokenizer, text: list[int], passkey: int, depth: float) -> list[int]:
    needle = tokenizer.encode(f"\n\nThe pass key is {passkey}. Remember it.\n\n").ids
    question = tokenizer.encode("\n\nWhat is the pass key? The pass key is").ids
    haystack = text[: len(text) - len(needle) - len(question)]
    place = int(depth * len(haystack))
    return [*haystack[:place], *needle, *haystack[place:], *question]


def ask(server: Any, prompt: list[int], **sampling: Any) -> Any:
    (chunk,) = run(server, {"prompt": prompt, "temperature": 0, "max_tokens": 1, **sampling})
    return chunk


def speed(chunks: list[Any]) -> Figures:
    metrics = [chunk["metrics"] for chunk in chunks]
    return {
        FIRST_TOKEN: statistics.median(one["first_token_ms"] for one in metrics) / 1000,
        DENSITY: 100 * metrics[0].get("attention_density", 1),
    }


def measure_smol(server: Any) -> Figures:
    tokenizer = Tokenizer.from_pretrained(SMOL)
    text = real_text(tokenizer)
    logprobs = ask(server, text, prompt_logprobs=0)["choices"][0]["prompt_logprobs"]
    passkeys = random.Random(0).sample(range(10_000, 100_000), len(DEPTHS))
    chunks = [
        ask(server, hide_passkey(tokenizer, text, passkey, depth), max_tokens=8)
        for passkey, depth in zip(passkeys, DEPTHS, strict=True)
    ]
    answers = zip(passkeys, chunks, strict=True)
    return speed(chunks) | {
        PASSKEYS: sum(str(passkey) in chunk["choices"][0]["text"] for passkey, chunk in answers),
        "perplexity of the whole text": math.exp(-statistics.fmean(logprobs[1:])),
        f"perplexity past token {MIN_TOKENS:,}": math.exp(
            -statistics.fmean(logprobs[MIN_TOKENS + 1 :])
        ),
    }


def measure_random(server: Any) -> Figures:
    prompts = [random.Random(seed).choices(range(VOCABULARY), k=RANDOM_TOKENS) for seed in range(6)]
    _warm_up, *chunks = (ask(server, prompt) for prompt in prompts)
    return speed(chunks)


PARTS = {
    "smol": (f"SmolLM2-135M, {SMOL_TOKENS:,} tokens", measure_smol, 1),
    "random": (f"random model, {RANDOM_TOKENS:,} tokens", measure_random, 2),
}
"""Each part's title, load and rounds."""


def measure(
    load: Callable[[Any], Figures], variables: dict[str, str], conditions: Conditions
) -> Figures:
    with serve(**conditions.variables, **variables) as server:
        if variables is SPARSE and "Sparse attention is on" not in server.log:
            raise RuntimeError(f"Sparse attention did not start:\n{server.log}")
        return load(server)


def report(title: str, results: Results) -> str:
    def row(name: str) -> list[str]:
        dense, sparse = (results[contender][name] for contender in CONTENDERS)
        if name in (DENSITY, PASSKEYS):
            return [name, f"{dense:.0f}", f"{sparse:.0f}", ABSENT]
        if name == FIRST_TOKEN:
            return [name, number(dense), number(sparse), f"{times(dense / sparse)} faster"]
        return [name, f"{dense:.2f}", f"{sparse:.2f}", f"{sparse / dense - 1:+.1%}"]

    return table([title, *CONTENDERS, "change"], map(row, results["dense"]))


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="make bench-sparse ARGS=...", epilog="MINFERENCE_DENSITY chooses another density."
    )
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--update-docs", action="store_true", help=f"write into {PAGE.name}")
    arguments = parser.parse_args()
    gpus = nvidia_gpus()
    if not gpus:  # Else each engine spends its first job compiling its sampler.
        os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")
    dtype = "auto" if gpus else fast_dtype()
    options = {"enable_prefix_caching": "false", "tensor_parallel_size": "1", "dtype": dtype}
    setting = f"{describe_machine(gpus)}; dtype {dtype}"

    with tempfile.TemporaryDirectory() as scratch:
        models = {"smol": SMOL, "random": make_fast_model(Path(scratch), context=RANDOM_TOKENS + 1)}
        for part in arguments.parts:
            title, load, rounds = PARTS[part]
            contenders = {name: partial(measure, load, given) for name, given in CONTENDERS.items()}
            results = take_turns(contenders, Conditions(str(models[part]), options, 1), rounds)
            sample = f"Median of {rounds} rounds" if rounds > 1 else "One round"
            text = f"{report(title, results)}\n\n{sample} of `make bench-sparse`: {setting}."
            print(f"\n{text}\n", flush=True)
            if arguments.update_docs:
                PAGE.write_text(replace_section(PAGE.read_text(), f"sparse {part}", text))


if __name__ == "__main__":
    main()
