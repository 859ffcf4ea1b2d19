"""Embedding, reranking, transcribing and tokenizing, on the fake engine."""

import pandas as pd
import pytest

from podllm import Generator, InvalidRequest
from tests.support.servers import FAKE, serve


@pytest.fixture(scope="module")
def remote():
    with serve(FAKE, FAKE_POOLING=1) as server, Generator.connect(server.url) as remote:
        yield remote


def test_each_text_gets_its_vector_in_order_across_jobs(remote):
    before = remote.stats.input_tokens
    texts = ["a " * count for count in range(1, 151)]
    assert remote.embed(pd.Series(texts)) == [[count, 2 * count] for count in range(1, 151)]
    assert remote.stats.input_tokens - before == sum(range(151))
    assert remote.embed("one two", dimensions=1) == [[2]]
    assert remote.embed([]) == []


def test_scores_come_in_the_documents_order(remote):
    assert remote.rerank("red fish", ["a cat", "a red fish", "a fish"] * 30) == [0, 2, 1] * 30


def test_one_text_gives_one_list_and_back(remote):
    assert remote.tokenize("ab") == [97, 98]
    assert remote.tokenize(["ab", "c"]) == [[97, 98], [99]]
    assert remote.detokenize((97, 98)) == "ab"
    assert remote.detokenize([[97, 98], [99]]) == ["ab", "c"]


def test_a_recording_is_a_path_or_bytes(remote, tmp_path):
    (path := tmp_path / "a.wav").write_bytes(b"12345")
    assert remote.transcribe(str(path), language="de", max_tokens=9) == "5 de 9"
    assert remote.transcribe([path, b"123"]) == ["5 None None", "3 None None"]
    with pytest.raises(InvalidRequest, match=r"b\.wav cannot be read") as raised:
        remote.transcribe([path, tmp_path / "b.wav"])
    assert "position 1" in raised.value.__notes__[0]


async def test_the_async_twins(remote):
    assert await remote.async_transcribe(b"12") == "2 None None"
    assert await remote.async_embed(["ab"]) == [[1, 2]]
    assert await remote.async_rerank("a", ["b", "a"]) == [0, 1]
    assert await remote.async_detokenize(await remote.async_tokenize("ab")) == "ab"


def test_the_text_at_fault_is_named_by_its_position(remote):
    with pytest.raises(InvalidRequest, match="too long") as raised:
        remote.embed(["a"] * 70 + ["word " * 3000] + ["a"] * 5)
    assert "position 70" in raised.value.__notes__[0]


@pytest.mark.parametrize(
    ("method", "arguments", "options", "words"),
    [
        ("embed", [["a", float("nan")]], {}, r"texts\[1\] must be a text, got NaN"),
        ("embed", [pd.DataFrame({"title": ["a"]})], {}, "is a DataFrame"),
        ("embed", [None], {}, "texts must be a list"),
        ("embed", ["a"], {"dimension": 1}, "nearest known name is dimensions"),
        ("rerank", ["", ["a"]], {}, "query must be a text"),
        ("transcribe", [[0.5, 0.1]], {}, r"audio\[0\] must be a path or a file's bytes"),
        ("transcribe", [b"1"], {"stop": "."}, "stop"),
        ("detokenize", ["abc"], {}, "must be a list of token ids"),
    ],
)
def test_a_bad_call_names_its_cause(remote, method, arguments, options, words):
    with pytest.raises(InvalidRequest, match=words):
        getattr(remote, method)(*arguments, **options)


def test_a_model_that_cannot_embed_says_so(fake_server):
    with (
        Generator.connect(fake_server.url) as llm,
        pytest.raises(InvalidRequest, match="served by"),
    ):
        llm.embed(["a", "b"])
