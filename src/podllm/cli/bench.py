"""`podllm bench`."""

import asyncio
import sys
from contextlib import nullcontext, redirect_stdout
from typing import Annotated, Any

import typer

from podllm.cli.output import AsJson, environment, print_json, print_table
from podllm.errors import InvalidRequest

_MOST_AT_ONCE = 400  # RunPod's limit for /openai.
_BAR_WIDTH = 50


def _option(meaning: str, value: str = "N") -> Any:
    return typer.Option(help=meaning, metavar=value, min=1)


def bench(
    endpoint: Annotated[str, typer.Option(metavar="NAME|ID|URL", help="The endpoint to measure.")],
    concurrency: Annotated[
        str, typer.Option(metavar="N,...", help="Requests at once, for each level.")
    ] = "1,4,16",
    rounds: Annotated[int, _option("A level sends this many times its concurrency.")] = 3,
    prompt_tokens: Annotated[int, _option("The rough length of each prompt.")] = 128,
    output_tokens: Annotated[int, _option("The length of each answer.")] = 128,
    seconds: Annotated[float, _option("The longest that a level may take.", "SECONDS")] = 120,
    wait: Annotated[float, _option("How long to wait for the first answer.", "SECONDS")] = 900,
    price: Annotated[
        float | None,
        typer.Option(
            min=0, metavar="DOLLARS", help="A worker's hourly price; RunPod's by default."
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Check an endpoint, and measure its cold start, speed and cost. Exit 1 if anything fails.

    Example: podllm bench --endpoint chat --concurrency 1,8
    """
    from podllm.deploy.bench import bench
    from podllm.deploy.load import Load

    load = Load(_read_levels(concurrency), rounds, prompt_tokens, output_tokens, seconds)
    environ = environment()
    with redirect_stdout(sys.stderr) if as_json else nullcontext():
        report = asyncio.run(bench(endpoint.strip(), environ, load, price, wait))
    (print_json if as_json else _print)(report)
    if not report["checks_passed"] or any(level["failed"] for level in report["levels"]):
        raise typer.Exit(1)


def _read_levels(text: str) -> tuple[int, ...]:
    words = [word.strip() for word in text.split(",")]
    if not all(word.isdecimal() and 1 <= int(word) <= _MOST_AT_ONCE for word in words):
        raise InvalidRequest(
            f"--concurrency must be numbers from 1 to {_MOST_AT_ONCE}, like 1,4,16, got {text!r}."
        )
    return tuple(map(int, words))


def _print(report: dict[str, Any]) -> None:
    levels, gpu = report["levels"], report["gpu"]
    hardware = f" on {gpu.get('count', 1)} x {' or '.join(gpu['pools'])}" if gpu else ""
    start = {
        True: "Cold start, to the first answer",
        False: "First answer (a worker was up, so this was no cold start)",
        None: "First answer (a cold start, if no worker was up)",
    }[report["cold_start"]]
    print(f"\n{report['model']}{hardware}\n{start}: {report['first_answer_s']:.1f} s")
    if phases := report["startup_s"]:
        print("The worker's start:", ", ".join(f"{name} {s:.1f} s" for name, s in phases.items()))
    print()
    columns = {
        "at once": ("concurrency", "d"),
        "workers": ("workers", "d"),
        "failed": ("failed", "d"),
        "first token ms": ("first_token_ms", ",.0f"),
        "slowest": ("slowest_first_token_ms", ",.0f"),
        "tokens/s": ("tokens_per_s", ",.1f"),
        "$ per million": ("dollars_per_million_tokens", ",.3f"),
    }
    rows = [
        ["-" if level[key] is None else format(level[key], form) for key, form in columns.values()]
        for level in levels
    ]
    print_table([list(columns), *rows])

    print("\nOutput tokens a second, by requests at once")
    fastest = max(level["tokens_per_s"] for level in levels) or 1
    for level in levels:
        bar = "#" * round(_BAR_WIDTH * level["tokens_per_s"] / fastest)
        print(f"{level['concurrency']:4} |{bar} {level['tokens_per_s']:,.0f}")

    for error in dict.fromkeys(error for level in levels for error in level["errors"]):
        print(f"Failed: {error}")
    if report["price_per_hour"] is None:
        print("For the cost, give a worker's --price for an hour.")
    if not report["checks_passed"]:
        print("A check failed. If jobs hang or lose chunks, deploy with JOB_LOOP=sdk.")
