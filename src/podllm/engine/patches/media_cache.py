"""Keeps one request's media, and its fate, from reaching the next request through the cache.

vLLM's front end counts an image as sent to the engine once it has processed it, and drops the data.
That is wrong if the request is then cancelled, refused or overtaken. Here it keeps and sends it.
"""

from typing import Any

from vllm.multimodal.cache.lru import LruKeyReplicatedSenderCache

from podllm.system.patching import require


def keep_processed_media(renderer: Any) -> None:
    require("cache media safely", lambda: renderer._mm_processor_only_cache)
    if isinstance(renderer._mm_processor_cache, LruKeyReplicatedSenderCache):
        renderer._mm_processor_cache = renderer._mm_processor_only_cache
