"""vLLM's own renderer and SmolVLM's processor, with no engine behind them."""

import asyncio
import io
import os
import threading
import wave
from unittest.mock import patch

import numpy as np
import pytest
from PIL import ExifTags, Image

from tests.support.images import blank_png, data_url, encoded, photo, showing
from tests.support.models import make_fast_vision_model

pytestmark = pytest.mark.engine

CONTEXT, MAX_BYTES = 1024, 1_000_000_000
TINY = data_url(blank_png(64, 64))
SMALL_TILES = {"size": {"longest_edge": 1024}}  # A square takes 336 tokens.


@pytest.fixture(scope="module")
def renderer(tmp_path_factory):
    from vllm.config import ModelConfig, VllmConfig
    from vllm.renderers import renderer_from_config

    from podllm.engine.runtime.media_loading import limit_media
    from podllm.engine.runtime.media_processing import MediaProcessing

    folder = make_fast_vision_model(tmp_path_factory.mktemp("vision"), context=CONTEXT)
    with patch.dict(os.environ):
        options = {"mm_processor_kwargs": SMALL_TILES, "mm_processor_cache_gb": 0}
        model = ModelConfig(str(folder), allowed_local_media_path=str(folder), **options)
        renderer = renderer_from_config(VllmConfig(model_config=model))
        limit_media(model, MAX_BYTES)
        MediaProcessing(renderer)
        renderer.folder = folder
        yield renderer
        renderer.shutdown()


@pytest.fixture
def decoded():
    """Notes each image that is decoded."""
    from vllm.multimodal.media import ImageMediaIO

    load = ImageMediaIO.load_bytes
    with patch.object(ImageMediaIO, "load_bytes", autospec=True, side_effect=load) as spy:
        yield spy.call_args_list


async def tokens(renderer, messages, *, pooling=False, context=CONTEXT, keep=None, **options):
    from vllm.renderers import ChatParams, TokenizeParams

    limits = TokenizeParams(context, truncate_prompt_tokens=keep, truncation_side="right")
    arguments = [messages], ChatParams(chat_template_kwargs={"tokenize": False}), limits
    extras = {"prompt_extras": {"mm_processor_kwargs": options}}
    if pooling:
        _, (prompt,) = renderer.render_chat(*arguments, **extras)
    else:
        _, (prompt,) = await renderer.render_chat_async(*arguments, **extras)
    return len(prompt["prompt_token_ids"])


def refused(words):
    from vllm.exceptions import VLLMValidationError

    return pytest.raises(VLLMValidationError, match=words)


@pytest.mark.parametrize("pooling", [False, True])
async def test_what_cannot_fit_is_refused_before_any_image_is_decoded(renderer, decoded, pooling):
    (path := renderer.folder / "photo.jpg").write_bytes(photo())
    for messages, why in [
        (showing(*[TINY] * 12), "maximum context length is 1024"),
        (showing(*[TINY] * 500), "maximum context length"),
        (showing(*[data_url(photo())] * 20), "maximum context length"),
        (showing(*[path.as_uri()] * 20), "maximum context length"),
        (showing(TINY, TINY, text=" a" * 500), "maximum context length"),
        (showing(path.as_uri(), text=" a" * 900), "maximum context length"),
        (showing(*[path.as_uri()] * 21), "MAX_MEDIA_BYTES is 1,000,000,000"),
        (showing(TINY, data_url(blank_png(14_000, 14_000))), "VLLM_MAX_IMAGE_PIXELS"),
        (showing(TINY, data_url(b"no image")), "cannot be read"),
        (showing(TINY, (renderer.folder / "missing.png").as_uri()), "cannot be read"),
    ]:
        with refused(why):
            await tokens(renderer, messages, pooling=pooling)
    assert not decoded


@pytest.mark.parametrize("pooling", [False, True])
async def test_a_damaged_image_is_the_callers_fault(renderer, pooling):
    with refused("cannot be decoded"):
        await tokens(renderer, showing(data_url(photo()[:5000])), pooling=pooling)


@pytest.mark.parametrize("options", [{}, {"do_image_splitting": False}])
async def test_a_prompt_that_just_fits_is_never_refused(renderer, options):
    for sizes in ([(64, 64), (1, 1)], [(900, 30), (3, 700), (513, 511)]):
        messages = showing(*(data_url(blank_png(*size)) for size in sizes))
        exact = await tokens(renderer, messages, context=9999, **options)
        assert await tokens(renderer, messages, context=exact, **options) == exact
        with refused("maximum context length"):
            await tokens(renderer, messages, context=exact - 20 * len(sizes), **options)


async def test_text_that_will_be_cut_off_does_not_count(renderer):
    assert await tokens(renderer, showing(TINY, TINY, text=" a" * 900), keep=1000) == 1000


async def test_a_processor_that_needs_pixels_is_shown_only_some_images(renderer, decoded):
    processor = renderer.mm_processor.info.get_hf_processor().image_processor
    original, counts = type(processor).preprocess, []

    def through_numpy(self, images, *args, **kwargs):
        counts.append(len([np.asarray(image) for image in images[0]]))
        return original(self, images, *args, **kwargs)

    with patch.object(type(processor), "preprocess", through_numpy):
        with refused("maximum context length"):
            await tokens(renderer, showing(*[TINY] * 24))
        assert (counts, decoded) == ([6], [])
        assert await tokens(renderer, showing(TINY, TINY)) < CONTEXT


async def test_a_cancel_stops_the_processor(renderer):
    processor = renderer.mm_processor.info.get_hf_processor().image_processor
    original, steps = type(processor).preprocess, []
    began, go_on = threading.Event(), threading.Event()

    def held(*args, **kwargs):
        steps.append("began")
        began.set()
        go_on.wait(60)
        result = original(*args, **kwargs)
        steps.append("ended")
        return result

    with patch.object(type(processor), "preprocess", held):
        jobs = [asyncio.create_task(tokens(renderer, showing(TINY))) for _ in range(6)]
        assert await asyncio.to_thread(began.wait, 60)
        for job in jobs:
            job.cancel()
        await asyncio.wait(jobs)
        go_on.set()
        assert await tokens(renderer, showing(TINY))
    assert steps == ["began", "began", "ended"]


def connector(max_bytes):
    from podllm.engine.runtime.media_loading import MeteredConnector

    return MeteredConnector(max_bytes=max_bytes, defers_images=True)


def test_an_image_is_sized_as_it_is_shown_and_an_animation_by_its_first_frame():
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    frames = [Image.new("RGB", (40, 10), (shade, 0, 0)) for shade in range(50)]
    files = [encoded(frames[0], kind, exif=exif) for kind in ("JPEG", "PNG", "WEBP", "TIFF")]
    for kind in ("GIF", "PNG", "WEBP"):
        files.append(encoded(frames[0], kind, save_all=True, append_images=frames[1:]))
    for data in files:
        image = connector(len(data) + 4 * 400).fetch_image(data_url(data))
        assert np.asarray(image.decode()).shape == (image.height, image.width, 3)


async def test_a_videos_frames_are_charged_before_they_are_decoded(tmp_path):
    import cv2
    from vllm.multimodal.video import VideoLoader

    writer = cv2.VideoWriter(tmp_path / "a.mp4", cv2.VideoWriter_fourcc(*"mp4v"), 10, (320, 240))
    for _ in range(40):
        writer.write(np.zeros((240, 320, 3), np.uint8))
    writer.release()
    url = data_url((tmp_path / "a.mp4").read_bytes(), "video/mp4")
    frames, _ = await connector(8_000_000).fetch_video_async(url)
    assert frames.shape == (32, 240, 320, 3)
    with patch.object(VideoLoader, "read_frames") as read, refused("MAX_MEDIA_BYTES"):
        await connector(7_000_000).fetch_video_async(url)
    assert not read.called

    frame = data_url(blank_png(320, 240), "video/jpeg")
    frames, _ = connector(1_000_000).fetch_video(frame)
    assert frames.shape == (1, 240, 320, 3)
    with refused("MAX_MEDIA_BYTES"):
        connector(1_000_000).fetch_video(frame + f",{frame.partition(',')[2]}" * 3)


async def test_clips_of_audio_share_the_limit():
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 1, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(80_000))
    url, loader = data_url(file.getvalue(), "audio/wav"), connector(500_000)
    assert len((await loader.fetch_audio_async(url))[0]) == 80_000
    with refused("MAX_MEDIA_BYTES"):
        await loader.fetch_audio_async(url)
