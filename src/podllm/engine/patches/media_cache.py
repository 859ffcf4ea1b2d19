"""Keeps one request's media, and its fate, from reaching the next request through the cache.

vLLM's front end counts an image as sent to the engine once it has processed it, and drops the data.
That is wrong if the request is then cancelled, refused or overtaken. Here it keeps and sends it.
"""

from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.multimodal.cache.lru import LruKeyReplicatedSenderCache

from podllm.system.patching import require, wrap


def keep_processed_media(renderer: Any) -> None:
    require("cache media safely", lambda: renderer._mm_processor_only_cache)
    if isinstance(renderer._mm_processor_cache, LruKeyReplicatedSenderCache):
        renderer._mm_processor_cache = renderer._mm_processor_only_cache


def key_media_by_content(renderer: Any) -> None:
    """Drop the callers' `uuid`s, under which vLLM would serve one caller's image to another."""

    def without_uuids(original: Any, data: Any, items: Any, _: Any, *args: Any, **kw: Any) -> Any:
        if any(item is None for of_a_kind in items.values() for item in of_a_kind):
            raise VLLMValidationError("A uuid alone names no media. Send its URL or data too.")
        return original(data, items, {}, *args, **kw)

    wrap(renderer, "_process_mm_uuids", without_uuids, "key media by its content")
