"""Lines of providers' batch files, as jobs for the routes that answer them."""

from collections.abc import Mapping
from typing import Any

from podllm.batch.reading.ambiguity import AmbiguousRow
from podllm.errors import InvalidRequest
from podllm.fields.casts import show
from podllm.jobs import routes

_ROUTE_BY_FIELD = {"messages": routes.CHAT, "prompt": routes.COMPLETIONS}


def read_request(line: Mapping[str, Any]) -> dict[str, Any]:
    """Read a line of OpenAI's, Azure's, Anthropic's or Mistral's, with its names folded."""
    url, body = line.get("url"), line.get("body")
    if body is None and isinstance(params := line.get("params"), dict):
        url, body = routes.MESSAGES, dict(params)
        if str(body.get("model")).startswith("claude"):  # No worker has it.
            del body["model"]
    if not isinstance(body, dict):
        raise InvalidRequest(f"body must be an object, got {show(body)}")
    url = url or next((route for name, route in _ROUTE_BY_FIELD.items() if name in body), None)
    if not isinstance(url, str):
        raise InvalidRequest(f"url must be a route such as /v1/embeddings, got {show(url)}")
    if url not in routes.OFFERED and f"/v1{url}" in routes.OFFERED:
        url = f"/v1{url}"  # Azure's batch files leave it out.
    return {"route": url, "body": body, "method": line.get("method") or "POST"}


def refuse_other_providers(line: Mapping[str, Any]) -> None:
    match line:
        case {"request": {"contents": _}} | {"contents": [{"parts": _}, *_]}:
            provider = "Gemini"
        case {"modelInput": {}}:
            provider = "Bedrock"
        case _:
            return
    raise AmbiguousRow(
        f"this is a line of {provider}'s batch format, which podllm does not read. "
        "Convert the file to OpenAI's or Anthropic's batch format."
    )
