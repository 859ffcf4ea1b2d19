"""`--instances`, on real Ray with fake engines."""

import contextlib

import psutil
import pytest

from tests.batch.harness import (
    FAKE_BATCH,
    SOME_SAVED,
    Batch,
    engines,
    generated_tokens,
    isolated,
)
from tests.support.fake_engine import counted
from tests.support.survivors import survivors

pytestmark = pytest.mark.slow

TOKENS = 25
PROMPTS = [f"slow {number}" for number in range(80)]
FLAGS = ("--instances", 2, "--max-tokens", TOKENS, "--batch-size", 2, "--window", 4)


def assert_all_answered(batch):
    answers = [(result["input"], result["output"]) for result in batch.results()]
    assert answers == [(prompt, [counted(TOKENS)]) for prompt in PROMPTS]


@pytest.mark.long
def test_a_killed_run_resumes_and_outlasts_a_lost_actor_and_a_dead_engine(tmp_path):
    batch = Batch(tmp_path, PROMPTS, *FLAGS, command=isolated(*FAKE_BATCH))
    with batch.start() as process:
        process.wait_for(SOME_SAVED)
        started, its_engines = process.descendants(), engines(process)
        process.popen.kill()
        assert not survivors(its_engines, timeout=60)
        # Ray's own agents would wait a minute or two for it to come back.
        for agent in survivors(started, timeout=0):
            with contextlib.suppress(psutil.NoSuchProcess):
                agent.kill()
    saved = batch.saved()

    with batch.start() as process:
        process.wait_for(SOME_SAVED)
        first, second = engines(process)
        first.parent().kill()
        second.kill()
        assert process.wait() == 0, process.log
    assert "Starting another" in process.log
    assert "Unclosed" not in process.log
    assert generated_tokens(process.log) == (len(PROMPTS) - saved) * TOKENS
    assert_all_answered(batch)


def test_on_a_cluster_each_engine_has_gpus_of_its_own_and_gets_the_commands_options(tmp_path):
    command = isolated("-m", "tests.batch.on_cluster", *FAKE_BATCH)
    flags = ("--template", "json {prompt}", "--schema", '{"type": "object"}', "--limit", 40)
    batch = Batch(tmp_path, PROMPTS, *FLAGS, *flags, "--tensor-parallel-size", 2, command=command)
    (tmp_path / ".env").write_text("FAKE_LOAD_ERROR=An unrelated variable reached an actor.")
    with batch.start() as process:
        process.wait_for(SOME_SAVED)
        given = [engine.environ()["CUDA_VISIBLE_DEVICES"] for engine in engines(process)]
        assert process.wait() == 0, process.log
    assert sorted(given) == ["0,1", "2,3"]
    assert "Unclosed" not in process.log
    parsed = [result["parsed"] for result in batch.results()]
    assert parsed == [[{"words": 3, "last": str(number)}] for number in range(40)]


@pytest.mark.long
def test_a_model_that_cannot_embed_is_loaded_once(tmp_path):
    batch = Batch(tmp_path, PROMPTS, "--instances", 1, "--embed", command=isolated(*FAKE_BATCH))
    log = batch.run(expect=2)
    assert log.count("cannot be served by the model") == 1
    assert "Starting another" not in log


@pytest.mark.long
def test_an_engine_that_cannot_start_ends_the_run_with_its_cause(tmp_path):
    batch = Batch(tmp_path, PROMPTS, *FLAGS, command=isolated(*FAKE_BATCH))
    assert batch.run(expect=2, FAKE_LOAD_ERROR="No such model.").endswith("No such model.\n")
