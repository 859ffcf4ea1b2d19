"""`podllm batch` on real vLLM. Every way of running it gives the same greedy answers."""

import json
import re

import pytest
from pyarrow import parquet

from tests.batch.harness import REAL_BATCH, SOME_SAVED, Batch, engines, generated_tokens, isolated
from tests.support.models import SMOL
from tests.support.servers import serve
from tests.support.survivors import survivors

pytestmark = pytest.mark.engine

TOKENS = 12
ROWS = [
    f"Row {number} says" if number % 4 else {"messages": [{"role": "user", "content": f"{number}"}]}
    for number in range(96)
]
SAMPLING = ("--temperature", 0, "--max-tokens", TOKENS, "--ignore-eos", "--return-token-ids")
SMALL_WINDOW = ("--batch-size", 2, "--window", 4)


@pytest.fixture(scope="module")
def local(fast_model):
    return ("--model", fast_model, "--dtype", "float32", "--max-model-len", 256, *SAMPLING)


@pytest.fixture(scope="module")
def plain(tmp_path_factory, local):
    batch = Batch(tmp_path_factory.mktemp("plain"), ROWS, *local, command=REAL_BATCH)
    with batch.start() as process:
        process.wait_for(SOME_SAVED)
        started = process.descendants()
        assert process.wait() == 0, process.log
    assert not survivors(started, timeout=0)
    assert not re.search("Triton|LD_PRELOAD", process.log), process.log
    results = batch.results()
    assert len({result["output"][0] for result in results}) > len(ROWS) / 4
    return results


def test_a_killed_and_resumed_run_agrees(tmp_path, local, plain):
    batch = Batch(tmp_path, ROWS, *local, *SMALL_WINDOW, command=REAL_BATCH)
    with batch.start() as process:
        process.wait_for(SOME_SAVED)
        started = process.descendants()
        process.popen.kill()
        assert not survivors(started)
    saved = batch.saved()
    assert 0 < saved < len(ROWS)
    revisions = json.loads(batch.progress.read_bytes().splitlines()[0])["revisions"]
    assert revisions["model"] == revisions["tokenizer"]
    assert revisions["model"].startswith("sha256:")
    assert generated_tokens(batch.run()) == (len(ROWS) - saved) * TOKENS
    assert batch.results() == plain


def test_a_dry_run_counts_the_tokens_that_a_run_sends(tmp_path, local, plain):
    log = Batch(tmp_path, ROWS, *local, command=REAL_BATCH).run("--dry-run")
    assert f"96 rows, {sum(result['usage']['input'] for result in plain):,} prompt tokens." in log


def test_an_endpoints_commit_is_recorded(tmp_path, smol_server):
    flags = ("--endpoint", smol_server.url, "--max-tokens", 2, "--batch-size", 1, "--window", 1)
    batch = Batch(tmp_path, ["Hi"] * 2000, *flags, command=REAL_BATCH)
    with batch.start() as process:
        process.wait_for(SOME_SAVED)
    revisions = json.loads(batch.progress.read_bytes().splitlines()[0])["revisions"]
    assert re.fullmatch(rf"{SMOL.lower()}@[0-9a-f]{{40}}", revisions["model"])


class TestOnAnEndpoint:
    @pytest.fixture(scope="class")
    @classmethod
    def endpoint(cls, fast_model, plain):
        # A random model would fill an object with white space until it is cut off.
        config = {"backend": "guidance", "disable_any_whitespace": True}
        compact = {"STRUCTURED_OUTPUTS_CONFIG": json.dumps(config)}
        with serve(MODEL_NAME=fast_model, DTYPE="float32", MAX_MODEL_LEN=256, **compact) as server:
            yield ("--endpoint", server.url, *SAMPLING)

    def test_the_run_agrees(self, tmp_path, plain, endpoint):
        batch = Batch(tmp_path, ROWS, *endpoint, command=REAL_BATCH)
        batch.run()
        assert batch.results() == plain

    def test_openai_lines_agree(self, tmp_path, plain, endpoint):
        rows = [
            {"custom_id": "chat", "url": "/v1/chat/completions", "body": ROWS[0]},
            {"custom_id": "text", "url": "/v1/completions", "body": {"prompt": ROWS[1]}},
        ]
        batch = Batch(tmp_path, rows, *endpoint, command=REAL_BATCH)
        batch.run()
        chat, text = (result["response"]["body"]["choices"][0] for result in batch.results())
        assert [chat["token_ids"], text["token_ids"]] == [row["token_ids"][0] for row in plain[:2]]

    def test_a_schemas_fields_become_columns(self, tmp_path, endpoint):
        fields = {"label": {"enum": ["a", "b"]}, "urgent": {"type": "boolean"}}
        schema = {
            "type": "object",
            "properties": fields,
            "required": [*fields],
            "additionalProperties": False,
        }
        flags = (*endpoint[:2], "--system", "Label it", "--max-tokens", 200, "--temperature", 0)
        batch = Batch(tmp_path, ROWS[:8], *flags, command=REAL_BATCH, output="out.parquet")
        assert "nonsense" in batch.run("--schema", '{"type": "nonsense"}', expect=2)
        batch.run("--schema", json.dumps(schema))
        for line in parquet.read_table(batch.output).to_pylist():
            assert {name: line[name] for name in fields} == json.loads(line["output"])

    def test_rows_that_are_all_cut_off_stop_the_run_with_their_cost(self, tmp_path, endpoint):
        schema = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}
        flags = (*endpoint[:2], "--schema", json.dumps(schema), "--max-tokens", 2, "--window", 64)
        log = Batch(tmp_path, ROWS * 20, *flags, command=REAL_BATCH).run(expect=2)
        assert "failed like this: The answer was cut off" in log
        assert 2 * 90 <= int(re.search(r"Generated (\d+) tokens", log)[1]) < 2 * 400

    @pytest.mark.long
    def test_of_2000_rows_with_logprobs_only_the_one_too_long_fails(self, tmp_path, endpoint):
        rows = [f"Row {number}" if number != 1234 else "word " * 300 for number in range(2000)]
        batch = Batch(tmp_path, rows, *endpoint, "--logprobs", 5, command=REAL_BATCH)
        batch.run(expect=1)

        results = batch.results()
        assert [result["input"] for result in results] == rows
        too_long = results.pop(1234)["error"]
        assert too_long["type"] == "invalid_request_error"
        assert "256" in too_long["message"]
        for result in results:
            assert [len(top) for top in result["top_logprobs"][0]] == [5] * TOKENS


@pytest.mark.long
def test_a_run_on_two_ray_actors_agrees(tmp_path, local, plain):
    flags = (*local, *SMALL_WINDOW, "--instances", 2)
    batch = Batch(tmp_path, ROWS, *flags, command=isolated(*REAL_BATCH))
    with batch.start() as process:
        process.wait_for(SOME_SAVED)
        its_engines = engines(process)
        assert process.wait() == 0, process.log
    assert len(its_engines) == 2
    assert not survivors(its_engines)
    assert batch.results() == plain
