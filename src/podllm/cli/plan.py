"""`podllm plan`."""

from typing import TYPE_CHECKING, Annotated

import typer
from rich import filesize

from podllm.cli.output import AsJson, environment, print_json, print_table, print_warnings

if TYPE_CHECKING:
    from podllm.deploy.plan import Option, Plan

Model = Annotated[str | None, typer.Argument(help="Hub id or folder; MODEL_NAME by default.")]
Context = Annotated[
    int | None,
    typer.Option(min=1, metavar="N", help="Tokens in a sequence; MAX_MODEL_LEN, or up to 8,192."),
]
Concurrency = Annotated[
    int | None,
    typer.Option(
        min=1, metavar="N", help="Sequences of that length to hold at once; 1 by default."
    ),
]


def plan(
    model: Model = None,
    context: Context = None,
    concurrency: Concurrency = None,
    image: Annotated[
        str | None, typer.Option(metavar="IMAGE", help="By default, the newest that suits.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Estimate which of RunPod's GPUs hold a model, and what they cost. Downloads no weights.

    Example: podllm plan Qwen/Qwen3-8B --context 16384 --concurrency 8
    """
    from podllm.config import Config
    from podllm.deploy.choices import Choices
    from podllm.deploy.hardware import find_hosts
    from podllm.deploy.needs import read_model, read_needs
    from podllm.deploy.plan import Plan
    from podllm.deploy.stock_image import IMAGES
    from podllm.deploy.support import usable_images
    from podllm.deploy.variables import with_setting

    config = Config(with_setting(environment(), "model", model))
    found = read_model(config)
    needs = read_needs(found, config, context, concurrency or 1)
    images = usable_images([image] if image else IMAGES, found.config, config)
    account = config.environ, config.findings
    made = Plan(needs, find_hosts(Choices(name=""), images, found.config, needs, {}, *account))
    if as_json:
        print_json(made.as_json() | {"warnings": config.findings.warnings})
    else:
        _print(made)
        print_warnings(config.findings.warnings)


def _print(made: "Plan") -> None:
    from podllm.deploy.describe import dollars

    needs, state = made.needs, made.needs.shape.cache_bytes(0)
    cache = filesize.decimal(needs.shape.cache_bytes(needs.context))
    of_state = f", of which {filesize.decimal(state)} is recurrent state" if state else ""
    print(
        f"{needs.model}: {filesize.decimal(needs.loaded_bytes)} of weights, and "
        f"{cache} of KV cache for {needs.context:,} tokens{of_state}.\n"
        f"Estimates for {needs.concurrency} x {needs.context:,} tokens at once, "
        f"with prices from {made.catalog.source}:\n"
    )
    header = ["pool", "GB", "fits", "GPUs", "KV tokens", "an hour", "cards"]
    print_table(
        [header, *(_row(option, dollars(option.price_per_hour)) for option in made.options)]
    )
    if best := next(iter(made.ranked()), None):
        print(f"\nRecommended: {best.gpus} x {best.pool}, {dollars(best.price_per_hour)} an hour.")
    else:
        print("\nNo pool serves that. Lower --context or --concurrency, or take a quantized model.")


def _row(option: "Option", price: str) -> list[object]:
    cards = option.cards + " (none free now)" * (option.availability == "NONE")
    if not option.fits:
        verdict = "no" if option.supported else "unsupported"
        return [option.pool, option.memory_gb, verdict, "", "", "", cards]
    tokens = "" if option.kv_tokens is None else f"{option.kv_tokens:,}"
    verdict = "yes" if option.serves else "fewer at once"
    return [option.pool, option.memory_gb, verdict, option.gpus, tokens, price, cards]
