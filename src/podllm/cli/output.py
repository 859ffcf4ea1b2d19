"""What the commands share: options, the environment, and ways to print."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import typer

from podllm.system.logs import hide_secrets, print_redacted, redact_values

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]
NameOrId = Annotated[str, typer.Argument(metavar="NAME", help="The endpoint's name or id.")]
Host = Annotated[str, typer.Option(help="Any but loopback needs PODLLM_API_KEY.")]
Port = Annotated[int, typer.Option(help="0 takes a free one.")]
NoAuth = Annotated[bool, typer.Option("--no-auth", help="Listen on an open host with no key.")]


def environment() -> dict[str, str]:
    """Read the variables, with `.env`, and redact their secrets from all that is printed."""
    from podllm.config import read_environment

    hide_secrets(environ := read_environment())
    return environ


def print_json(value: Any) -> None:
    print_redacted(json.dumps(redact_values(value), indent=2))


def print_table(rows: Sequence[Sequence[object]]) -> None:
    """Print aligned columns, never cut to the terminal, so that they can be pasted."""
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (str(cell).ljust(width) for cell, width in zip(row, widths, strict=True))
        print("  ".join(cells).rstrip())


def print_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print(f"Warning: {warning}", file=sys.stderr)


def confirm(question: str, yes: bool) -> None:
    if yes:
        return
    sys.stdout.flush()
    try:
        agreed = typer.confirm(question, err=True)
    except typer.Abort:
        agreed = False
    if not agreed:
        print("Nothing was changed. --yes goes ahead without asking.", file=sys.stderr)
        raise typer.Exit(1)
