"""Reading a request's body, within its limit, as an object whose values stay JSON bytes."""

import asyncio
import base64
import json
import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError
from msgspec import Raw

from podllm.endpoint.queue.job_queue import JobQueue
from podllm.errors import InvalidRequest

RawBody = dict[str, Raw]

_decode_object = msgspec.json.Decoder(RawBody).decode


async def read_object(request: web.Request, limit: float, queue: JobQueue) -> RawBody:
    """Read the body as a JSON object, whatever its content type says."""
    body = bytearray()
    try:
        async with _upload(request, limit, queue) as count:
            async for piece in request.content.iter_any():
                if len(body) + len(piece) > limit:
                    raise web.HTTPRequestEntityTooLarge(int(limit), len(body) + len(piece))
                count(len(piece))
                body += piece
        return split_object(body)
    except RecursionError:
        raise InvalidRequest("The body is nested too deep; a job may nest 100 deep.") from None
    except ValueError as error:
        raise InvalidRequest(f"The body is not valid JSON: {error}.") from None
    finally:
        body.clear()  # An error's traceback would keep it until the garbage collector runs.


async def read_form(request: web.Request, limit: float, queue: JobQueue) -> RawBody:
    """Read a multipart form. Files become base64, and repeated or `name[]` fields lists."""
    async with _upload(request, limit, queue) as count:
        most = int(limit) if math.isfinite(limit) else 0
        count(request.content_length or most)  # aiohttp reads a form in one call.
        try:
            form = await request.clone(client_max_size=most).post()
        except (ValueError, LookupError, AssertionError) as error:
            raise InvalidRequest(f"The multipart form cannot be read: {error}.") from None
    parts: dict[str, list[Any]] = {}
    for name, part in form.items():
        parts.setdefault(name, []).append(_read_part(name, part))
    return {
        name.removesuffix("[]"): _raw(values if name.endswith("[]") or values[1:] else values[0])
        for name, values in parts.items()
    }


def split_object(body: bytes | bytearray) -> RawBody:
    """Parse the top level of a JSON object."""
    try:
        return _decode_object(body.decode())
    except ValueError:
        # Python's parser also takes NaN and half surrogate pairs. They are passed on, so that the
        # handler can name the field at fault.
        value = json.loads(body)
    if not isinstance(value, dict):
        raise InvalidRequest(f"The body must be a JSON object, got {json.dumps(value)[:60]}.")
    return {name.encode(errors="replace").decode(): _raw(item) for name, item in value.items()}


def _read_part(name: str, part: str | bytes | bytearray | web.FileField) -> str | bool:
    if isinstance(part, web.FileField):
        with part.file as file:
            part = file.read()
    if not isinstance(part, str):
        return base64.b64encode(part).decode()
    if name == "stream" and part.lower() in ("true", "false"):
        return part.lower() == "true"
    return part


def _raw(value: Any) -> Raw:
    return Raw(json.dumps(value, separators=(",", ":")))


@asynccontextmanager
async def _upload(
    request: web.Request, limit: float, queue: JobQueue
) -> AsyncIterator[Callable[[int], None]]:
    """Hold an upload to the limits of size and time. Yield the function that counts its bytes."""
    too_large = InvalidRequest(f"The body is over this route's {limit / 1e6:g} MB limit.", code=413)
    if (request.content_length or 0) > limit:
        raise too_large
    seconds = queue.limits.upload_timeout
    try:
        with queue.receiving() as count:
            async with asyncio.timeout(seconds):
                yield count
    except TimeoutError:
        raise InvalidRequest(f"The body did not arrive within {seconds:g} s.", code=408) from None
    except web.HTTPRequestEntityTooLarge:
        raise too_large from None
    except (web.RequestPayloadError, HttpProcessingError) as error:
        raise InvalidRequest(f"The body cannot be read: {error}") from None
