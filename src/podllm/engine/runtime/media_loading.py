"""Loads one prompt's media within MAX_MEDIA_BYTES. Of an image, it reads only the header."""

import asyncio
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from io import BytesIO
from typing import Any

from PIL import ExifTags, Image
from vllm import envs
from vllm.multimodal.image import open_image
from vllm.multimodal.media import AudioMediaIO, ImageMediaIO, MediaConnector, VideoMediaIO
from vllm.multimodal.video import VideoLoader

from podllm.engine.patches.media import GuardedDownloads, guard_media, refusal
from podllm.system.patching import require

require(
    "limit a prompt's media",
    lambda: (
        MediaConnector.load_from_url,
        MediaConnector.load_from_url_async,
        VideoLoader.read_frames,
    ),
)

_LOADS_AT_ONCE = 8


def limit_media(model: Any, max_bytes: int) -> GuardedDownloads:
    """Have vLLM load media with a `MeteredConnector`. `model` is its `ModelConfig`."""
    # Releases after 0.32 have a lower limit of their own.
    os.environ.setdefault("VLLM_MAX_MEDIA_REQUEST_DECODE_BYTES", str(max_bytes))
    # For these models, vLLM unpacks each image as soon as it is loaded.
    defers = not getattr(model.hf_config, "use_unified_vision_chunk", False)
    hosts = model.allowed_media_domains
    return guard_media(hosts, MeteredConnector, max_bytes=max_bytes, defers_images=defers)


class EncodedImage:
    """Stands in a prompt for an image that has not been decoded."""

    def __init__(self, data: bytes, load: Callable[[bytes], Any]) -> None:
        self._data, self._load = data, load
        most = envs.VLLM_MAX_IMAGE_PIXELS
        limit = f"VLLM_MAX_IMAGE_PIXELS is {most:,}. Scale it down."
        try:
            header = open_image(BytesIO(data))
        except Image.DecompressionBombError:
            raise refusal(f"An image has too many pixels to be opened, and {limit}") from None
        except Exception:  # Each format has errors of its own.
            raise refusal("An image cannot be read: its format is unknown.") from None
        self.width, self.height = header.size[:: -1 if _lies_on_its_side(header) else 1]
        if 0 < most < self.width * self.height:
            raise refusal(f"An image has {self.width:,} by {self.height:,} pixels, and {limit}")

    def decode(self) -> Any:
        try:
            return self._load(self._data)
        except Exception as error:
            raise refusal(f"An image cannot be decoded: {error}") from None


class MeteredConnector(MediaConnector):  # type: ignore[misc]
    """Charges each file for its own size, and for what it decodes to."""

    def __init__(self, *args: Any, max_bytes: int, defers_images: bool, **options: Any) -> None:
        super().__init__(*args, **options)
        self._max_bytes, self._defers_images = max_bytes, defers_images
        self._used, self._lock = 0, threading.Lock()
        self._turns = asyncio.Semaphore(_LOADS_AT_ONCE)

    def load_from_url(self, url: str, reader: Any, /, **options: Any) -> Any:
        return self._charged(super().load_from_url(url, self._metered(reader), **options), reader)

    async def load_from_url_async(self, url: str, reader: Any, /, **options: Any) -> Any:
        async with self._turns:
            self._charge(0)  # vLLM goes on to the other files after one has been refused.
            media = await super().load_from_url_async(url, self._metered(reader), **options)
            return self._charged(media, reader)

    def _metered(self, reader: Any) -> Any:
        if isinstance(reader, ImageMediaIO):
            reader.load_bytes = partial(self._open_image, reader.load_bytes, self._defers_images)
        elif isinstance(reader, VideoMediaIO):
            frames = reader.image_io  # It reads a video that is sent as a list of JPEGs.
            frames.load_bytes = partial(self._open_image, frames.load_bytes, False)
            reader.video_loader = _metered_video(type(reader.video_loader), self._charge)
        return reader

    def _open_image(self, load: Callable[[bytes], Any], defer: bool, data: bytes) -> Any:
        image = EncodedImage(data, load)
        self._charge(len(data) + 4 * image.width * image.height)
        return image if defer else image.decode()

    def _charged(self, media: Any, reader: Any) -> Any:
        if isinstance(reader, AudioMediaIO):
            self._charge(media[0].nbytes)  # vLLM limits a single clip while it decodes.
        elif isinstance(reader, VideoMediaIO):
            self._charge(len(media.original_bytes))
        return media

    def _charge(self, size: int) -> None:
        with self._lock:
            self._used += size
        if self._used > self._max_bytes:
            raise refusal(
                f"The prompt's media takes at least {self._used:,} bytes once it is decoded, and "
                f"MAX_MEDIA_BYTES is {self._max_bytes:,}. Send less of it, or scale it down."
            )


def _metered_video(loader: Any, charge: Callable[[int], None]) -> Any:
    """Return a video loader that charges for the sampled frames before it decodes them."""
    import cv2

    class Metered(loader):  # type: ignore[misc]
        @classmethod
        def read_frames(cls, video: Any, frames: list[int], /, *args: Any, **options: Any) -> Any:
            pixels = video.get(cv2.CAP_PROP_FRAME_WIDTH) * video.get(cv2.CAP_PROP_FRAME_HEIGHT)
            charge(3 * int(pixels) * len(frames))
            return super().read_frames(video, frames, *args, **options)

    return Metered()


def _lies_on_its_side(header: Any) -> bool:
    """Whether its EXIF data turns it by a quarter. `getexif` would decode a PNG."""
    exif = Image.Exif()
    with suppress(Exception):  # vLLM ignores damaged data too.
        exif.load(header.info["exif"])
        return exif[ExifTags.Base.Orientation] in (5, 6, 7, 8)
    return False
