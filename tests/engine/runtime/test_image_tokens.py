"""Counts on other families' processors, which are built here around a small model's tokenizer."""

import os
from unittest.mock import patch

import pytest

from tests.support.images import blank_png, data_url, photo, showing
from tests.support.models import SMOL

pytestmark = [pytest.mark.engine, pytest.mark.long]


def tokenizer_with(**tokens):
    import transformers

    tokens = {f"{name}_token": token for name, token in tokens.items()}
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL, extra_special_tokens=tokens)
    return tokenizer, {f"{name}_id": getattr(tokenizer, f"{name}_id") for name in tokens}


def template(image):
    return "{% for part in messages[0].content %}{{ part.text or '" + image + "' }}{% endfor %}"


def qwen(hf):
    start, pad, end = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"
    tokenizer, ids = tokenizer_with(
        image=pad, video="<|video_pad|>", vision_start=start, vision_end=end
    )
    images = hf.Qwen2VLImageProcessor(size={"shortest_edge": 3136, "longest_edge": 12_845_056})
    config = hf.Qwen2_5_VLConfig(architectures=["Qwen2_5_VLForConditionalGeneration"], **ids)
    videos = hf.Qwen2VLVideoProcessor()
    return config, hf.Qwen2_5_VLProcessor(images, tokenizer, videos, template(start + pad + end))


def gemma(hf):
    audio = {"audio": "<|audio|>", "boa": "<|audio>", "eoa": "<audio|>"}
    tokenizer, ids = tokenizer_with(image="<|image|>", boi="<|image>", eoi="<image|>", **audio)
    config = hf.Gemma4Config(
        architectures=["Gemma4ForConditionalGeneration"],
        vision_config={"default_output_length": 280},
        **ids,
    )
    media = hf.Gemma4AudioFeatureExtractor(), hf.Gemma4ImageProcessor()
    videos = hf.Gemma4VideoProcessor()
    return config, hf.Gemma4Processor(*media, tokenizer, videos, template("<|image|>"))


@pytest.mark.parametrize("family", [qwen, gemma])
async def test_photos_and_pages_are_refused_only_if_they_do_not_fit(family, tmp_path):
    import transformers
    from vllm.config import ModelConfig, VllmConfig
    from vllm.renderers import ChatParams, TokenizeParams, renderer_from_config

    from podllm.engine.runtime.image_tokens import TooManyImageTokens
    from podllm.engine.runtime.media_loading import limit_media
    from podllm.engine.runtime.media_processing import MediaProcessing

    async def tokens(files, context):
        chat = ChatParams(chat_template_kwargs={"tokenize": False})
        messages = showing(*map(data_url, files))
        _, (prompt,) = await renderer.render_chat_async([messages], chat, TokenizeParams(context))
        return len(prompt["prompt_token_ids"])

    for part in family(transformers):
        part.save_pretrained(tmp_path)
    model = ModelConfig(str(tmp_path), max_model_len=32_768, dtype="bfloat16")
    renderer = renderer_from_config(VllmConfig(model_config=model))
    with patch.dict(os.environ):
        limit_media(model, 2_000_000_000)
        MediaProcessing(renderer)
        for files in ([photo()] * 2, [blank_png(1240, 1754)] * 8):
            exact = await tokens(files, 32_768)
            assert await tokens(files, exact) == exact
            with pytest.raises(TooManyImageTokens):
                await tokens(files, exact - 25 * len(files))
    renderer.shutdown()
