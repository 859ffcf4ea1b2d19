"""`make check-api`: holds our requests, and the stand-in's replies, to RunPod's API description.

The tests of the deploying commands are run, and the stand-in records every call that they make.
"""

import argparse
import json
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jsonschema import Draft202012Validator

from builder.tools import run
from tests.support.runpod_api import EXCHANGES_VARIABLE

Json = dict[str, Any]

USED = {
    "GET /v2/billing/serverless",
    "GET /v2/catalog/gpus",
    "GET /v2/network-volumes/{id}",
    "GET /v2/serverless",
    "POST /v2/serverless",
    "PATCH /v2/serverless/{id}",
    "DELETE /v2/serverless/{id}",
    "GET /v2/serverless/{id}/workers",
    "GET /v2/serverless/{id}/workers/{workerId}/logs",
}
# Paging is newer than some descriptions. This is sent only where a reply has offered it.
_OFFERED_BY_THE_SERVER = "cursor"


class Description:
    """An OpenAPI 3.1 document, whose schemas are JSON Schema 2020-12."""

    def __init__(self, document: Json) -> None:
        self._document = document

    def problems(self, exchange: Json) -> Iterator[str]:
        operation = (
            self._document["paths"].get(exchange["path"], {}).get(exchange["method"].lower())
        )
        if not operation:
            yield "there is no such operation"
            return
        yield from self._parameters(operation, exchange)
        request = self._resolve(operation.get("requestBody", {}))
        if exchange["body"] is not None or request.get("required"):
            kind = exchange["headers"].get("Content-Type")
            yield from self._content("the request", request, kind, exchange["body"])
        responses, status = operation["responses"], exchange["status"]
        response = responses.get(str(status), responses.get("default") if status >= 400 else None)
        if response is None:
            yield f"the status {status} is not described"
        elif exchange["reply"] is not None or "content" in self._resolve(response):
            label, kind = f"the {status} reply", exchange["content_type"]
            yield from self._content(label, self._resolve(response), kind, exchange["reply"])

    def _parameters(self, operation: Json, exchange: Json) -> Iterator[str]:
        known = {one["name"]: one for one in map(self._resolve, operation.get("parameters", []))}
        for name in exchange["query"].keys() - known.keys() - {_OFFERED_BY_THE_SERVER}:
            yield f"the parameter {name} is unknown"
        for name, parameter in known.items():
            text = exchange["query" if parameter["in"] == "query" else "headers"].get(name)
            if text is not None:
                kind = self._resolve(parameter["schema"]).get("type")
                value = int(text) if kind == "integer" and text.isdecimal() else text
                value = text.split(",") if kind == "array" else value
                yield from self._validate(name, parameter["schema"], value)
            elif parameter.get("required") and parameter["in"] != "path":
                yield f"the parameter {name} is missing"

    def _content(self, label: str, described: Json, kind: str, value: Any) -> Iterator[str]:
        if form := described.get("content", {}).get(kind):
            yield from self._validate(label, form["schema"], value)
        else:
            yield f"{label} may not be {kind}"

    def _validate(self, label: str, schema: Json, value: Any) -> Iterator[str]:
        whole = {**schema, "components": self._document.get("components", {})}
        validator = Draft202012Validator(whole, format_checker=Draft202012Validator.FORMAT_CHECKER)
        for error in validator.iter_errors(value):
            yield f"{label}, at {error.json_path}: {error.message[:300]}"

    def _resolve(self, node: Json) -> Json:
        if "$ref" not in node:
            return node
        target = self._document
        for key in node["$ref"].split("/")[1:]:
            target = target[key]
        return self._resolve(target)


def record_exchanges() -> list[Json]:
    with tempfile.NamedTemporaryFile("r") as file:
        os.environ[EXCHANGES_VARIABLE] = file.name
        run(sys.executable, "-m", "pytest", "-q", "-m", "not engine", "tests/deploy")
        return [json.loads(line) for line in file]


def main() -> None:
    parser = argparse.ArgumentParser(prog="make check-api")
    parser.add_argument("spec", type=Path, help="RunPod's OpenAPI description of v2, as JSON")
    path = parser.parse_args().spec
    try:
        document = json.loads(path.read_bytes())
        if "paths" not in document:
            raise ValueError("it has no paths")
    except (OSError, ValueError, TypeError) as error:
        sys.exit(f"{path} is not an OpenAPI description in JSON: {error}")

    description, calls, problems = Description(document), Counter[str](), set()
    for exchange in record_exchanges():
        calls[call := f"{exchange['method']} {exchange['path']}"] += 1
        problems |= {f"{call}: {problem}" for problem in description.problems(exchange)}
    problems |= {f"{call}: no test makes this call" for call in USED - calls.keys()}
    for call, count in sorted(calls.items()):
        print(f"{count:6}  {call}")
    if problems:
        sys.exit("\n".join([*sorted(problems), f"These do not fit {path}."]))
    print(f"All {calls.total()} requests and their replies fit {path}.")


if __name__ == "__main__":
    main()
