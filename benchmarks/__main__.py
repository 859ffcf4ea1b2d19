"""`make bench`: measures podllm's speed. docs/development/benchmarks.md has the method."""

import argparse
import os
import shlex
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from benchmarks.conditions import HANG_TIMEOUT_S, Conditions
from benchmarks.parts import (
    constraints,
    download,
    large_batch,
    offline,
    parsed,
    scaling,
    sweep,
    worker,
)
from benchmarks.report import describe_machine, replace_section
from benchmarks.rounds import take_turns
from builder.tools import ROOT, nvidia_gpus
from tests.support.models import fast_dtype, make_fast_model
from tests.support.process import Process

PARTS = {
    "constraints": constraints.PART,
    "offline": offline.PART,
    "download": download.PART,
    "worker": worker.PART,
    "large": large_batch.PART,
    "parsed": parsed.PART,
    "scaling": scaling.PART,
    "sweep": sweep.PART,
}
CONTENDERS = list(dict.fromkeys(name for part in PARTS.values() for name in part.contenders))
PAGE = ROOT / "docs/development/benchmarks.md"


def engine_option(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if not name or not value:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, got {text!r}")
    return name.lower().replace("-", "_"), value


def read_arguments(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="make bench ARGS=...", epilog="MODEL_NAME in the environment chooses another model."
    )
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    add("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    add("--rounds", type=int, help="by default 1 for constraints, scaling and sweep, else 3")
    add("--scale", type=float, default=1, help="the share of each load's jobs to run")
    add(
        "--option",
        type=engine_option,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="an engine option for every contender, such as dtype=half",
    )
    add("--update-docs", action="store_true", help=f"write the results into {PAGE.name}")
    arguments = parser.parse_args(words)
    if arguments.scale <= 0 or (arguments.rounds is not None and arguments.rounds < 1):
        parser.error("--scale and --rounds must be above 0")
    if arguments.update_docs and (arguments.scale < 1 or {*arguments.contenders} != {*CONTENDERS}):
        parser.error("--update-docs takes only whole runs: leave out --scale and --contenders")
    if not any(
        name in PARTS[p].contenders for p in arguments.parts for name in arguments.contenders
    ):
        parser.error("none of these --contenders runs in these --parts")
    return arguments


def fetch_model(name: str | None, scratch: Path) -> str:
    """Have the model on disk first, so that no contender's start holds a download."""
    if not name:
        return str(make_fast_model(scratch / "fast-model"))
    if Path(name).exists():
        return str(Path(name).resolve())
    with Process("-m", "podllm", "download", MODEL_NAME=name) as fetching:
        if fetching.wait(HANG_TIMEOUT_S):
            sys.exit(fetching.log)
    return name


def main(words: list[str]) -> None:
    arguments = read_arguments(words)
    model_name, gpus = os.environ.get("MODEL_NAME"), nvidia_gpus()
    os.environ.setdefault("VLLM_CPU_KVCACHE_SPACE", "2")
    options = {
        "max_model_len": "2048",
        "tensor_parallel_size": "1",
        "enforce_eager": "false" if gpus and model_name else "true",
        "dtype": "auto" if gpus or model_name else fast_dtype(),
        **dict(arguments.option),
    }
    folder = PAGE.parent if arguments.update_docs else ROOT / "build" / "bench"
    folder.mkdir(parents=True, exist_ok=True)
    command = ["make", "bench", *([f"MODEL_NAME={model_name}"] if model_name else [])]
    if choices := [word for word in words if word != "--update-docs"]:
        command.append(f"ARGS={shlex.join(choices)}")

    shortfalls = []
    with tempfile.TemporaryDirectory() as scratch:
        conditions = Conditions(fetch_model(model_name, Path(scratch)), options, arguments.scale)
        for name in arguments.parts:
            part = PARTS[name]
            chosen = {
                who: run for who, run in part.contenders.items() if who in arguments.contenders
            }
            if not chosen:
                continue
            rounds = arguments.rounds or part.rounds
            with closing(part):
                results = take_turns(chosen, conditions, rounds)
            figures = part.report(results, folder)
            shortfalls += part.shortfalls(results)
            sample = f"Median of {rounds} rounds" if rounds > 1 else "One round"
            setting = f"{describe_machine(gpus)}; dtype {options['dtype']}"
            text = f"{figures}\n\n{sample} of `{shlex.join(command)}`: {setting}."
            print(f"\n## {name}\n\n{text}\n", flush=True)
            if arguments.update_docs:
                PAGE.write_text(replace_section(PAGE.read_text(), name, text))
            else:
                (folder / f"{name}.md").write_text(text + "\n")
    if shortfalls and arguments.scale >= 1:
        sys.exit("\n".join(shortfalls))


if __name__ == "__main__":
    main(sys.argv[1:])
