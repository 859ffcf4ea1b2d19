"""`podllm status`."""

import asyncio
from typing import Annotated, Any

import typer

from podllm.cli.output import AsJson, environment, print_json, print_table, print_warnings


def status(
    name: Annotated[
        str | None, typer.Argument(help="An endpoint's name or id. Without one, all are listed.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show an endpoint's model, health, spend, settings, workers and jobs. Starts no worker.

    Example: podllm status chat
    """
    from podllm.deploy.status import list_endpoints, read_status

    environ = environment()
    if name is None:
        report, lines = asyncio.run(list_endpoints(environ)), None
    else:
        report, lines = asyncio.run(read_status(name, environ))
    if as_json:
        print_json(report)
        return
    if lines:
        _print_one(report, lines)
    elif report["endpoints"]:
        _print_summaries(report["endpoints"])
    else:
        print("This account has no endpoints.")
    print_warnings(report["warnings"])


def _print_summaries(endpoints: list[dict[str, Any]]) -> None:
    from podllm.deploy.describe import dollars

    rows = [
        [
            *(one["name"], one["id"], one["type"], one["model"] or "-"),
            one["health"].replace("_", " "),
            f"{one['gpus']} x {' or '.join(one['gpu'])}" if one["gpus"] else "-",
            f"{one['ready_workers']} of {one['max_workers']}",
            dollars(one["spend_30_days"]),
        ]
        for one in endpoints
    ]
    print_table([["name", "id", "type", "model", "health", "GPUs", "workers", "30 days"], *rows])


def _print_one(report: dict[str, Any], lines: list[str]) -> None:
    _print_summaries([report])
    print(f"It is at {report['url']}", *lines, sep="\n")
    if jobs := report["jobs"]:
        print("Jobs:", ", ".join(f"{count} {state}" for state, count in jobs.items()))
    rows = [
        [
            worker["id"],
            worker["status"].lower() + " (old settings)" * bool(worker.get("isStale")),
            worker.get("gpuTypeId") or "",
            "" if worker.get("uptimeSeconds") is None else f"{worker['uptimeSeconds']} s",
        ]
        for worker in report["workers"]
    ]
    print_table([["worker", "state", "GPU", "up for"], *rows] if rows else [["No workers."]])
