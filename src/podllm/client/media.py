"""Images, audio and video that are given as a path, bytes or a PIL image.

They stay as they are until their job is sent, so a long list of paths takes no memory. A `str` is
always text here, since a message may come from anyone.
"""

import base64
import io
import json
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from podllm.errors import InvalidRequest

_SIGNATURES = {
    "image/png": rb"\x89PNG",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF....WEBP",
    "image/bmp": rb"BM....\0\0\0\0",
    "image/tiff": rb"II\*\0|MM\0\*",
    "image/avif": rb"....ftypavi",
    "image/heic": rb"....ftyp(hei|mif)",
    "audio/wav": rb"RIFF....WAVE",
    "audio/flac": rb"fLaC",
    "audio/ogg": rb"OggS",
    "audio/mpeg": rb"ID3[\x02-\x04]|\xff[\xe2\xe3\xf1-\xf3\xf9-\xfb]",
    "audio/mp4": rb"....ftypM4[AB]",
    "video/mp4": rb"....ftyp",
    "video/webm": rb"\x1a\x45\xdf\xa3",
}
_PART_BYTES = 100


def is_media(value: Any) -> bool:
    pil = sys.modules.get("PIL.Image")  # Whoever has such an image has imported it.
    return isinstance(value, os.PathLike | bytes) or bool(pil and isinstance(value, pil.Image))


def media_type(data: bytes) -> str | None:
    """Tell an image's, a recording's or a video's MIME type by its first bytes."""
    return next((kind for kind, mark in _SIGNATURES.items() if re.match(mark, data, re.S)), None)


def data_url(media: Any) -> str:
    with _reading(media):
        data = _read(media)
    kind = media_type(data) or "application/octet-stream"
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def media_part(media: Any) -> dict[str, Any]:
    """Make a part of a message's content, in OpenAI's form."""
    url = data_url(media)
    kind = url[len("data:") : url.index("/")]
    if kind == "application":
        formats = ", ".join(_SIGNATURES)
        raise InvalidRequest(f"{_name(media)} is in none of these formats: {formats}.", "messages")
    return {"type": f"{kind}_url", f"{kind}_url": {"url": url}}


def inline_media(value: Any) -> Any:
    """Copy a job's input, with the media in its messages, or its `file`, as data URLs."""
    if isinstance(value, list | tuple):
        return [inline_media(item) for item in value]
    if not isinstance(value, Mapping):
        return value
    content = [value["content"]] if is_media(value.get("content")) else value.get("content")
    if isinstance(content, list | tuple):
        value = {**value, "content": [_as_part(item) for item in content]}
    return {
        name: data_url(item) if name in ("url", "file") and is_media(item) else inline_media(item)
        for name, item in value.items()
    }


def inlined_size(value: Any) -> int:
    """Estimate the most bytes that a value takes as JSON, without reading its media."""
    media: list[Any] = []
    size = len(json.dumps(value, default=media.append))
    for one in media:
        if not is_media(one):
            raise TypeError(f"Object of type {type(one).__name__} is not JSON serializable")
        with _reading(one):
            size += _PART_BYTES + _raw_size(one) * 4 // 3
    return size


def _as_part(item: Any) -> Any:
    if isinstance(item, str):
        return {"type": "text", "text": item}
    # Transformers has {"type": "image", "image": ...}, and vLLM has image_pil.
    media = next(filter(is_media, item.values() if isinstance(item, Mapping) else [item]), None)
    return item if media is None else media_part(media)


def _raw_size(media: Any) -> int:
    if isinstance(media, os.PathLike):
        return os.path.getsize(media)
    return len(media) if isinstance(media, bytes) else int(media.width * media.height * 4)


def _read(media: Any) -> bytes:
    if isinstance(media, os.PathLike):
        return Path(media).read_bytes()
    if isinstance(media, bytes):
        return media
    # A photo would be ten times as large without loss.
    form = "JPEG" if media.format in ("JPEG", "MPO") else "PNG"
    image = media if media.mode in ("L", "LA", "P", "RGB", "RGBA") else media.convert("RGB")
    image.save(buffer := io.BytesIO(), form, quality=95, exif=media.getexif())
    return buffer.getvalue()


@contextmanager
def _reading(media: Any) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InvalidRequest(f"{_name(media)} cannot be read: {reason}.") from None


def _name(media: Any) -> str:
    return os.fsdecode(media) if isinstance(media, os.PathLike) else "The media"
