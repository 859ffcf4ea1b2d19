import json

import numpy
import pytest

from podllm.system import strict_json
from podllm.system.threads import read_json


@pytest.mark.parametrize("text", ['é\n"😀', "half a pair: \ud83d"])
def test_the_quick_encoder_writes_the_same_values(text):
    value = {"text": text, "logprobs": [None, -1e-9, 3], "top": {7: True}}
    assert json.loads(strict_json.dumps_plain(value)) == json.loads(strict_json.dumps(value))


def test_the_quick_encoder_takes_a_subclass_that_a_wrap_has_set():
    assert strict_json.dumps_plain({"top_p": numpy.float64(0.5)}) == b'{"top_p":0.5}'


@pytest.mark.parametrize("count", [1, 50_000])
async def test_short_and_long_texts_are_read_alike(count):
    value = [{"n": [n, None]} for n in range(count)]
    assert await read_json(json.dumps(value).encode()) == value
