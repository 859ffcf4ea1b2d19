"""Turns a prompt's media into the engine's input: it is counted, then decoded, then processed."""

import asyncio
from collections.abc import Callable
from typing import Any

import torch
from vllm.multimodal.media.connector import global_thread_pool

from podllm.engine.patches.media import intercept_processing, refusal
from podllm.engine.runtime.image_tokens import check_fit
from podllm.engine.runtime.media_loading import EncodedImage

_DECODED_AT_ONCE = 4  # Prompts. The processor takes one at a time, and the rest wait encoded.
_CHEAP_PIXELS = 4_000_000


class MediaProcessing:
    def __init__(self, renderer: Any) -> None:
        self._renderer = renderer
        self._turns = asyncio.Semaphore(_DECODED_AT_ONCE)
        self._thread = intercept_processing(renderer, self._process, self._process_async)

    def _process(self, original: Any, prompt: Any, /, *args: Any, **options: Any) -> Any:
        """The routes of pooling models call this themselves, in a thread."""
        part = prompt.get("encoder_prompt", prompt)
        _key_by_content(part)
        if images := _encoded_images(part):
            if self._may_not_fit(images):
                check_fit(self._renderer.mm_processor, images, part, options.get("tok_params"))
            part["multi_modal_data"] = part["multi_modal_data"] | {
                "image": [image.decode() for image in images]
            }
        return original(prompt, *args, **options)

    async def _process_async(self, original: Any, prompt: Any, /, *args: Any, **kw: Any) -> Any:
        part = prompt.get("encoder_prompt", prompt)
        if not (media := part.get("multi_modal_data")):
            return await original(prompt, *args, **kw)
        _key_by_content(part)
        if self._may_not_fit(images := _encoded_images(part)):
            processor = self._renderer.mm_processor
            await self._in_thread(check_fit, processor, images, part, kw.get("tok_params"))
        async with self._turns:
            if images:
                decoding = [global_thread_pool.submit(image.decode) for image in images]
                media["image"] = await asyncio.gather(*map(asyncio.wrap_future, decoding))
            return await self._in_thread(self._renderer.process_for_engine, prompt, *args, **kw)

    def _may_not_fit(self, images: list[EncodedImage]) -> bool:
        """Whether counting is worth its time. An encoder's tokens take none of the context."""
        costly = len(images) > 1 or any(one.width * one.height > _CHEAP_PIXELS for one in images)
        return costly and not self._renderer.model_config.is_encoder_decoder

    async def _in_thread(self, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run it in the processor's thread. A cancel ends it at its next call of torch."""
        interruptible = _Interruptible()

        def run() -> Any:
            with interruptible:
                return work(*args, **kwargs)

        try:
            return await asyncio.wrap_future(self._thread.submit(run))
        finally:
            interruptible.cancelled = True


class _Interruptible(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    cancelled = False

    def __torch_function__(self, call: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.cancelled:
            raise asyncio.CancelledError
        return call(*args, **kwargs or {})


def _key_by_content(prompt: Any) -> None:
    """Drop the callers' `uuid`s, under which vLLM would serve one caller's image to another."""
    if prompt.pop("multi_modal_uuids", None):
        lists = (items for items in prompt["multi_modal_data"].values() if isinstance(items, list))
        if any(item is None for items in lists for item in items):
            raise refusal("A uuid alone names no media. Send its URL or data too.")


def _encoded_images(prompt: Any) -> list[EncodedImage]:
    images = (prompt.get("multi_modal_data") or {}).get("image", ())
    return [image for image in images if isinstance(image, EncodedImage)]
