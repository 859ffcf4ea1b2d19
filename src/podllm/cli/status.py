"""`podllm status`."""

import asyncio
from typing import Annotated, Any

import typer

from podllm.cli.output import AsJson, environment, print_json, print_table, print_warnings


def status(
    name: Annotated[str | None, typer.Argument(help="Its name or id; else all are listed.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show an endpoint's settings, price, workers and jobs. Starts no worker."""

    from podllm.deploy.status import list_endpoints, read_status

    environ = environment()
    report = asyncio.run(list_endpoints(environ) if name is None else read_status(name, environ))
    if as_json:
        print_json(report)
    elif name is not None:
        _print(report)
    elif listed := report["endpoints"]:
        print_table([list(listed[0]), *(list(endpoint.values()) for endpoint in listed)])
    else:
        print("This account has no endpoints.")


def _print(report: dict[str, Any]) -> None:
    from podllm.deploy.describe import aligned

    print(f"{report['name']} has the id {report['id']}, and is at {report['url']}")
    print(*aligned(report["settings"]), report["price"], sep="\n")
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
    print_warnings(report["warnings"])
