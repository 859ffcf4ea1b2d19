"""Calls vLLM's app with no socket."""

import asyncio
import base64
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from urllib3 import encode_multipart_formdata

from podllm.errors import InvalidRequest, ServerError
from podllm.jobs.engine_protocol import Response
from podllm.jobs.routes import AUDIO
from podllm.system import strict_json

Message = dict[str, Any]


@asynccontextmanager
async def call_app(app: Any, method: str, route: str, body: Message) -> AsyncIterator[Response]:
    content, content_type = (
        _as_form(body) if route in AUDIO else (strict_json.dumps_plain(body), "application/json")
    )
    scope = {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.3"},  # Later ones ignore a disconnect.
        "http_version": "1.1",
        "scheme": "http",
        "method": method,
        "path": route,
        "raw_path": route.encode(),
        "root_path": "",
        "query_string": b"",
        "headers": [(b"host", b"podllm"), (b"content-type", content_type.encode())],
    }
    unread = [{"type": "http.request", "body": content}]
    hung_up = asyncio.Event()
    sent: asyncio.Queue[Message | None] = asyncio.Queue()

    async def receive() -> Message:
        if unread:
            return unread.pop()
        await hung_up.wait()
        return {"type": "http.disconnect"}

    async def pieces() -> AsyncIterator[bytes]:
        while message := await sent.get():
            yield message.get("body", b"")
            if not message.get("more_body"):
                return
        raise ServerError(f"{route} broke off its answer. The worker's log has the cause.")

    def on_end(task: asyncio.Task[None]) -> None:
        _running.discard(task)
        if not task.cancelled():
            task.exception()  # The app has logged it, and answered 500 if it still could.
        sent.put_nowait(None)

    task = asyncio.create_task(app(scope, receive, sent.put))
    _running.add(task)
    task.add_done_callback(on_end)
    try:
        start = await sent.get()
        if start is None:
            raise ServerError(f"{route} gave no answer. The worker's log has the cause.")
        kind = dict(start["headers"]).get(b"content-type", b"").decode()
        yield Response(start["status"], kind, pieces())
    finally:
        hung_up.set()  # Cancelling the task would leave the route's own tasks generating.


_running: set[asyncio.Task[None]] = set()


def _as_form(body: Message) -> tuple[bytes, str]:
    parts: list[tuple[str, Any]] = [("file", ("audio", _decode_file(body.get("file"))))]
    for name, value in body.items():
        if name != "file" and value is not None and name.isidentifier():
            field = f"{name}[]" if name == "timestamp_granularities" else name
            for item in value if isinstance(value, list) else [value]:
                parts.append((field, item if isinstance(item, str) else strict_json.dumps(item)))
    return encode_multipart_formdata(parts)


def _decode_file(file: object) -> bytes:
    wanted = "file must be the audio as base64, or as a base64 data URL"
    if not isinstance(file, str) or not file:
        raise InvalidRequest(wanted, "file")
    encoded = file.partition(",")[2] if file.startswith("data:") else file
    try:
        return base64.b64decode("".join(encoded.split()), validate=True)
    except ValueError as error:
        raise InvalidRequest(f"{wanted}: {error}", "file") from None
