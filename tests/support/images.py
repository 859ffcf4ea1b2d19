"""Images that are small as files and large once decoded."""

import base64
import io
from functools import cache

from PIL import Image


def encoded(image, kind, **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


@cache
def blank_png(width, height, shade=0):
    return encoded(Image.new("1", (width, height), shade), "PNG", compress_level=1)


@cache
def photo():
    """A JPEG of 12 megapixels."""
    return encoded(Image.new("RGB", (4000, 3000), "teal"), "JPEG")


def data_url(data, kind="image/png"):
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def showing(*urls, text="What is this?"):
    """A conversation of one turn."""
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]
