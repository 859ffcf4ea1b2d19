"""vLLM's own caches and wire format, with requests in any order."""

import random
from types import SimpleNamespace

import pytest

pytestmark = pytest.mark.engine
IMAGE_BYTES = 1 << 20


class Rig:
    """A front end and an engine whose caches each hold four images."""

    def __init__(self):
        from vllm.multimodal.cache import base, lru

        from podllm.engine.patches.media_cache import send_media_once

        media = SimpleNamespace(mm_processor_cache_gb=4.5 / 1024, allow_missing_mm_embeddings=False)
        config = SimpleNamespace(get_multimodal_config=lambda: media)

        class Renderer:
            _mm_processor_cache = lru.LruKeyReplicatedSenderCache(config)
            _mm_processor_only_cache = base.MultiModalProcessorOnlyCache(config)
            mm_processor_cache = property(lambda self: self._mm_processor_cache)

        self.renderer, self.core = Renderer(), SimpleNamespace(add_request_async=self._receive)
        self._engine_cache = lru.LruKeyReplicatedReceiverCache(config)
        self.sent_bytes, self.seen, self.breaks = 0, [], False
        send_media_once(
            SimpleNamespace(renderer=self.renderer, engine_core=self.core, model_config=config)
        )

    def render(self, *shades, key=None):
        import torch
        from vllm.multimodal import inputs

        features = []
        for shade in shades:
            pixels = torch.full([IMAGE_BYTES], shade, dtype=torch.uint8)
            element = inputs.MultiModalFieldElem(pixels, inputs.MultiModalBatchedField())
            name, new = key or str(shade), inputs.MultiModalKwargsItem(pixels=element)
            item, _ = self.renderer.mm_processor_cache.get_and_update_item((new, []), name)
            place = inputs.PlaceholderRange(0, 1)
            features.append(inputs.MultiModalFeatureSpec(item, "image", name, place, name))
        return SimpleNamespace(mm_features=features)

    async def send(self, request):
        """Return the images that the engine has for it."""
        await self.core.add_request_async(request)
        return self.seen

    async def _receive(self, request):
        from vllm.multimodal.inputs import MultiModalFeatureSpec
        from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

        if self.breaks:
            raise OverflowError
        frames = MsgpackEncoder().encode(request.mm_features)
        self.sent_bytes = sum(map(len, frames))
        features = MsgpackDecoder(list[MultiModalFeatureSpec]).decode(frames)
        self._engine_cache.get_and_update_features(features)
        self.seen = [int(feature.data["pixels"].data[0]) for feature in features]


async def test_an_image_crosses_once_though_its_first_request_never_came():
    rig = Rig()
    rig.render(1)
    assert await rig.send(rig.render(1)) == [1]
    assert rig.sent_bytes > IMAGE_BYTES
    assert await rig.send(rig.render(1)) == [1]
    assert rig.sent_bytes < 1000


async def test_a_key_that_is_used_again_does_not_bring_back_the_earlier_image():
    rig = Rig()
    await rig.send(rig.render(1, key="mine"))
    rig.render(2, 3, 4, 5)  # These push it out of the front end's cache alone.
    assert await rig.send(rig.render(6, key="mine")) == [6]


async def test_requests_get_their_images_whatever_the_order_and_whichever_are_lost():
    rig, chance, waiting, spared = Rig(), random.Random(0), [], 0
    for _ in range(600):
        shades = chance.choices(range(7), k=chance.choice([1, 1, 2, 3]))
        waiting.append((shades, rig.render(*shades)))
        if len(waiting) < 3:
            continue
        shades, request = waiting.pop(chance.randrange(3))
        rig.breaks = chance.random() < 0.05
        if rig.breaks:
            with pytest.raises(OverflowError):
                await rig.send(request)
            continue
        for _sample in range(chance.choice([0, 1, 1, 2])):
            assert await rig.send(request) == shades
            spared += rig.sent_bytes < IMAGE_BYTES
    assert spared > 100
