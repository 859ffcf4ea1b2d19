"""Labelling and embedding a table with `podllm batch`, on the fake engine."""

import csv
import re

import pytest
from pyarrow import parquet

from tests.batch.harness import SOME_SAVED, Batch, generated_tokens
from tests.support.fake_engine import counted

SCHEMA = '{"properties": {"words": {"type": "integer"}, "last": {"type": "string"}}}'


def read_table(path):
    if path.suffix == ".parquet":
        return parquet.read_table(path).to_pylist()
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("output", ["out.csv", "out.parquet"])
def test_answers_that_were_cut_off_fail_and_only_they_are_retried(tmp_path, fake_server, output):
    rows = [{"prompt": "json a", "max_tokens": 5}, "json b", {"prompt": "json c", "max_tokens": 5}]
    batch = Batch(tmp_path, rows, "--endpoint", fake_server.url, "--schema", SCHEMA, output=output)
    batch.run("--max-tokens", 2, expect=1)
    first, second, _ = read_table(batch.output)
    assert (first["last"], bool(second["last"])) == ("a", False)
    assert "cut off" in second["error"]

    batch.output.chmod(0o600)
    assert generated_tokens(batch.run("--retry-failed", "--max-tokens", 4)) == 4
    assert batch.output.stat().st_mode & 0o777 == 0o600
    lines = read_table(batch.output)
    assert [(int(line["words"]), line["last"]) for line in lines] == [(2, last) for last in "abc"]
    assert not any(line["error"] for line in lines)
    assert not batch.progress.exists()


def test_a_run_whose_rows_are_nearly_all_cut_off_stops_early_and_can_go_on(tmp_path, fake_server):
    rows = [{"prompt": "json a", "max_tokens": 5} if n == 7 else f"json {n}" for n in range(400)]
    flags = ("--endpoint", fake_server.url, "--schema", SCHEMA, "--max-tokens", 2, "--window", 32)
    batch = Batch(tmp_path, rows, *flags)
    log = batch.run(expect=2)
    assert re.search(r"^16/400 rows, 1[56] failed, ", log, re.M)
    assert re.search(r"first 100 rows \d+ failed like this: The answer was cut off", log)
    assert batch.saved() == 1

    log = batch.run("--keep-going", expect=1)
    assert "399 failed like this: The answer was cut off" in log
    assert generated_tokens(log) == 399 * 2
    assert log.endswith(f"from {399 * 2} prompt tokens.\n")


def test_cut_off_answers_are_counted_in_the_bar_and_the_summary(tmp_path, fake_server):
    log = Batch(tmp_path, ["a", "b"], "--endpoint", fake_server.url, "--max-tokens", 1).run()
    assert "2/2 rows, 2 cut off, " in log
    assert "2 answered, 0 failed. Among the answers: 2 cut off. " in log


@pytest.mark.slow
def test_a_retry_takes_mended_rows_resumes_and_mixes_in_no_other_input(tmp_path, fake_server):
    batch = Batch(tmp_path, ["a", "", "b", ""], "--endpoint", fake_server.url, "--batch-size", 1)
    batch.run("--max-tokens", 1, expect=1)
    batch.flags += ("--retry-failed", "--max-tokens", 2)
    assert "not made with this --schema" in batch.run("--schema", SCHEMA, expect=2)
    batch.input.write_text('"a" "x" "other" "y"')
    assert "its row 2 does not answer" in batch.run(expect=2)

    batch.input.write_text('"a" {"prompt": "slow", "max_tokens": 200} "b" "y"')
    with batch.start() as process:
        process.wait_for(SOME_SAVED)
        process.popen.kill()
    assert generated_tokens(batch.run()) == 200
    results = [(result["index"], *result["output"]) for result in batch.results()]
    assert results == list(enumerate(map(counted, [1, 200, 1, 2])))
    assert "has no failed rows" in batch.run()


@pytest.mark.slow
def test_embedding_survives_a_kill_and_a_bad_row_fails_alone(tmp_path):
    rows = [{"title": "slow", "body": "a " * number} for number in range(120)]
    rows[70]["body"] = "word " * 3000
    flags = ("--embed", "--template", "{title} {body}", "--limit", 100, "--batch-size", 2)
    batch = Batch(tmp_path, rows, *flags, "--window", 4, output="out.parquet")
    with batch.start(FAKE_POOLING=1) as process:
        process.wait_for(SOME_SAVED)
        process.popen.kill()
    assert "Resuming" in batch.run(expect=1, FAKE_POOLING=1)
    lines = read_table(batch.output)
    assert "too long" in lines[70]["error"]
    vectors = [[1 + number, 5 + 2 * number] if number != 70 else None for number in range(100)]
    assert [line["embedding"] for line in lines] == vectors


def test_a_model_that_cannot_embed_fails_no_row(tmp_path, fake_server):
    batch = Batch(tmp_path, ["a"], "--embed", "--endpoint", fake_server.url)
    assert "cannot be served by the model" in batch.run(expect=2)


def test_each_of_several_turns_is_answered_with_the_earlier_answers_in_view(tmp_path, fake_server):
    batch = Batch(tmp_path, [{"turns": ["a b", "c"]}], "--endpoint", fake_server.url)
    batch.run("--max-tokens", 4)
    (result,) = batch.results()
    assert result["turn_outputs"] == [[counted(4)] * 2]
    assert result["usage"] == {"input": 2 + (2 + 4 + 1), "output": 8}


def test_a_dry_run_shows_what_would_be_sent_and_does_nothing(tmp_path):
    flags = (
        "--template",
        "Sum up {title}",
        "--system",
        "Be brief",
        "--endpoint",
        "any",
        "--dry-run",
    )
    log = Batch(tmp_path, [{"title": "a\nb", "body": "c"}] * 3, *flags).run(N=12)
    for line in (
        '  system: "Be brief"\n  user: "Sum up a\\nb"\n',
        'Not sent, only kept as metadata: ["body"]',
        "n = 12, from the variable N",
        "Dry run: 3 rows, about ",
    ):
        assert line in log
    assert [path.name for path in tmp_path.iterdir()] == ["rows.jsonl"]
