"""Refuses a prompt whose images cannot fit the context, before any of them is decoded.

No formula holds for all models, so the model's own processor runs on tensors that have no memory.
"""

import logging
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from PIL import Image
from vllm.exceptions import VLLMValidationError

from podllm.engine.runtime.media_loading import EncodedImage

_PLACEHOLDER_TOKENS = 16  # More than stand for an image in any chat template's text.


class TooManyImageTokens(VLLMValidationError):  # type: ignore[misc]
    pass


def check_fit(processor: Any, images: list[EncodedImage], prompt: Any, limits: Any) -> None:
    """`limits` are the prompt's `TokenizeParams`, if it has any."""
    context, text = processor.info.ctx.model_config.max_model_len, 0
    # /tokenize allows more than the context, but so many images would cost gigabytes.
    if limits and 0 < (limits.max_total_tokens or 0) <= context:
        context = limits.max_total_tokens
        if limits.truncate_prompt_tokens is None:
            text = len(prompt.get("prompt_token_ids", ()))
    for tokens in _lower_bounds(processor, images, prompt.get("mm_processor_kwargs")):
        if (least := text + tokens - _PLACEHOLDER_TOKENS * len(images)) > context:
            raise TooManyImageTokens(
                f"This model's maximum context length is {context} tokens (MAX_MODEL_LEN). With "
                f"its images, the prompt has at least {least:,}. Send fewer or smaller images.",
                parameter="messages",
            )


def _lower_bounds(processor: Any, images: list[EncodedImage], options: Any) -> Iterator[int]:
    """Yield the tokens of ever more of the images.

    They are counted together, since some models give an image fewer tokens beside others.
    """

    def count(stand_ins: list[Any]) -> int:
        text = processor.dummy_inputs.get_dummy_text({"image": len(stand_ins)})
        names = {"image": [str(number) for number in range(len(stand_ins))]}  # Or it hashes pixels.
        with _WithoutPixels():
            out = processor(
                text, processor.info.parse_mm_data({"image": stand_ins}), names, options
            )
        return sum(span.length for span in out["mm_placeholders"]["image"])

    parts = [images[: len(images) // share] for share in (64, 16, 4) if len(images) >= 4 * share]
    try:
        for part in (*parts, images):
            yield count([_meta_tensor(image.height, image.width) for image in part])
    except Exception:  # This processor needs pixels, so it gets some, but never for all the images.
        with suppress(Exception):
            for part in parts:
                yield count([Image.new("RGB", (image.width, image.height)) for image in part])


def _meta_tensor(height: int, width: int) -> Any:
    if width <= 4:  # vLLM would take it for the channels. Neither shape has more tokens.
        height, width = (width, height) if height > 4 else (5 * height, 5 * width)
    return torch.empty((3, height, width), dtype=torch.uint8, device="meta")


class _WithoutPixels(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Leaves a meta tensor where it is, when vLLM moves the processor's outputs to the CPU."""

    def __torch_function__(self, call: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if call is torch.Tensor.cpu else call(*args, **kwargs or {})


# Transformers would warn that it cannot resize a meta tensor in this way.
logging.getLogger("transformers.image_processing_backends").addFilter(
    lambda record: "LANCZOS" not in str(record.msg)
)
