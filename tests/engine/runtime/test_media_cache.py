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

        from podllm.engine.patches.media_cache import keep_processed_media

        media = SimpleNamespace(mm_processor_cache_gb=4.5 / 1024, allow_missing_mm_embeddings=False)
        config = SimpleNamespace(get_multimodal_config=lambda: media)

        class Renderer:
            _mm_processor_cache = lru.LruKeyReplicatedSenderCache(config)
            _mm_processor_only_cache = base.MultiModalProcessorOnlyCache(config)
            mm_processor_cache = property(lambda self: self._mm_processor_cache)

        self.renderer = Renderer()
        self._engine_cache = lru.LruKeyReplicatedReceiverCache(config)
        keep_processed_media(self.renderer)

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

    def send(self, request):
        """Return the images that the engine has for it."""
        from vllm.multimodal.inputs import MultiModalFeatureSpec
        from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

        frames = MsgpackEncoder().encode(request.mm_features)
        features = MsgpackDecoder(list[MultiModalFeatureSpec]).decode(frames)
        self._engine_cache.get_and_update_features(features)
        return [int(feature.data["pixels"].data[0]) for feature in features]


def test_an_image_arrives_though_its_first_request_never_came():
    rig = Rig()
    rig.render(1)
    assert rig.send(rig.render(1)) == rig.send(rig.render(1)) == [1]


def test_a_key_that_is_used_again_does_not_bring_back_the_earlier_image():
    rig = Rig()
    rig.send(rig.render(1, key="mine"))
    rig.render(2, 3, 4, 5)  # These push it out of the front end's cache alone.
    assert rig.send(rig.render(6, key="mine")) == [6]


def test_requests_get_their_images_whatever_the_order_and_whichever_are_lost():
    rig, chance, waiting = Rig(), random.Random(0), []
    for _ in range(200):
        shades = chance.choices(range(7), k=chance.choice([1, 1, 2, 3]))
        waiting.append((shades, rig.render(*shades)))
        if len(waiting) == 3:
            shades, request = waiting.pop(chance.randrange(3))
            for _sample in range(chance.choice([0, 1, 1, 2])):
                assert rig.send(request) == shades
