"""Which jobs share vLLM's prefix cache."""

import re
from urllib.request import urlopen
from uuid import uuid4

import pytest

from podllm import Generator
from tests.batch.harness import REAL_BATCH, Batch
from tests.support.jobs import run
from tests.support.shapes import shapes

pytestmark = pytest.mark.engine

LONG = "tide " * 140  # More than a block of the cache.
SHAPES = ["plain native", "native messages", "native as openai", "plain completions", "chat"]
SHAPES += ["responses text", "messages"]


def cache_hits(server):
    with urlopen(f"{server.url}/metrics") as metrics:
        return float(re.search(rb"^vllm:prefix_cache_hits_total\S* (\S+)", metrics.read(), re.M)[1])


def finds_cached(server, send, salts):
    """For each salt in turn, whether `send(salt)` found its prompt in the cache."""
    found = []
    for salt in salts:
        before = cache_hits(server)
        send(salt)
        found.append(cache_hits(server) > before)
    return found


def assert_kept_apart(server, send):
    one, other = uuid4().hex, uuid4().hex
    assert finds_cached(server, send, [one, other, one]) == [False, False, True]


@pytest.mark.parametrize("name", SHAPES)
def test_every_shape_of_job_shares_prompts_only_under_the_same_salt(smol_server, name):
    def send(salt):
        job = shapes(LONG, length=1)[name]
        job.get("openai_input", job.get("body", job))["cache_salt"] = salt
        run(smol_server, job)

    assert_kept_apart(smol_server, send)


@pytest.mark.parametrize("as_openai", [False, True])
def test_a_beam_search_keeps_its_salt(smol_server, as_openai):
    job = {"prompt": LONG, "use_beam_search": True, "max_tokens": 1, "use_openai_format": as_openai}
    assert_kept_apart(smol_server, lambda salt: run(smol_server, job | {"cache_salt": salt}))


def test_cached_tokens_confirm_no_prompt_of_another_salt(smol_server):
    def cached_tokens(salt):
        job = {
            "prompt": f"Secret: {LONG}",
            "sampling_params": {"max_tokens": 1, "cache_salt": salt},
        }
        return run(smol_server, job)[-1]["metrics"]["cached_tokens"]

    assert [cached_tokens(salt) > 0 for salt in ("a", None, "b", "a")] == [False] * 3 + [True]


def test_a_generator_and_a_batch_pass_it_on(smol_server, tmp_path):
    with Generator.connect(smol_server.url) as llm:
        assert_kept_apart(
            smol_server, lambda salt: llm.generate(LONG, max_tokens=1, cache_salt=salt)
        )
    flags = ("--endpoint", smol_server.url, "--max-tokens", 1, "--overwrite")
    batch = Batch(tmp_path, [LONG], *flags, command=REAL_BATCH)
    assert_kept_apart(smol_server, lambda salt: batch.run("--cache-salt", salt))
