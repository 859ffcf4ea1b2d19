"""`podllm batch` from its command line to its output, on the fake engine."""

import json
import os
import pty
import subprocess
import sys

import pytest

from tests.batch.harness import FAKE_BATCH, Batch
from tests.support.environment import child_environment
from tests.support.fake_engine import counted
from tests.support.ports import reserved_port
from tests.support.process import ROOT, Process
from tests.support.servers import FAKE, serve

CHAT = [{"role": "user", "content": "Hi there"}]


def test_results_come_in_order_and_a_bad_row_fails_alone(tmp_path):
    rows = [
        {"id": "first", "prompt": "slow one", "max_tokens": 20, "topic": "x"},
        {"messages": CHAT},
        {"prompt": "a", "max_tokens": 10.5},
        "word " * 3000,
        "fail",
        7,
        *(f"row {number}" for number in range(100)),
    ]
    batch = Batch(tmp_path, rows, "--max-tokens", 2, "--n", 2, "--batch-size", 4)
    log = batch.run(expect=1)

    results = batch.results()
    assert [result["index"] for result in results] == list(range(106))
    assert results[0] == {
        "index": 0,
        "id": "first",
        "input": "slow one",
        "output": [counted(20)] * 2,
        "finish_reason": ["length"] * 2,
        "usage": {"input": 2, "output": 40},
        "metadata": {"topic": "x"},
    }
    assert (results[1]["input"], results[1]["output"]) == (CHAT, [counted(2)] * 2)
    errors = {result["index"]: result["error"] for result in results if "output" not in result}
    assert list(errors) == [2, 3, 4, 5]
    assert errors[2]["param"] == "max_tokens"
    assert "2048" in errors[3]["message"].replace(",", "")
    assert errors[4]["type"] == "server_error"
    assert errors[5]["message"].startswith("rows.jsonl, line 6: ")
    assert log.splitlines()[-1].startswith(f"Wrote 106 rows to {batch.output}: 102 answered, 4 f")
    assert "\x1b" not in log
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.jsonl", "rows.jsonl"]


def test_a_file_of_options_can_ask_for_token_ids_and_logprobs(tmp_path):
    (tmp_path / "rows.csv").write_text("Question\none two\n")
    (tmp_path / ".env").write_text("PROMPT_LOGPROBS=0\n")
    options = {"dataset_path": "rows.csv", "results_path": "out.json", "max_new_tokens": 2}
    options |= {"enable_decode_inference_result": False, "logprobs": 1}
    (tmp_path / "batch.json").write_text(json.dumps(options))
    with Process(*FAKE_BATCH, "batch.json", cwd=tmp_path) as process:
        assert process.wait() == 0, process.log

    (result,) = json.loads((tmp_path / "out.json").read_text())
    assert result["output"] == result["token_ids"] == [[0, 1]]
    assert result["logprobs"] == [[-1.0, -1.0]]
    assert result["top_logprobs"] == [[[{"token": " 0", "token_id": 0, "logprob": -1.0}]] * 2]
    assert (result["prompt_token_ids"], result["prompt_logprobs"]) == ([0, 1], [None, -2.0])


def test_openai_lines_get_openai_results(tmp_path, fake_server):
    rows = [
        {"custom_id": "a", "method": "POST", "url": url, "body": {"messages": CHAT}}
        for url in ("/v1/chat/completions", "/v1/nothing")
    ]
    batch = Batch(tmp_path, rows, "--endpoint", fake_server.url, "--max-tokens", 3)
    batch.run(expect=1)

    good, bad = batch.results()
    assert (good["custom_id"], good["error"], good["response"]["status_code"]) == ("a", None, 200)
    assert good["response"]["body"]["choices"][0]["message"]["content"] == counted(3)
    assert bad["response"]["status_code"] >= 400
    assert "/v1/nothing" in bad["error"]["message"]


@pytest.mark.parametrize(
    ("content", "output", "message"),
    [
        ('"a"\n{"prompt": \n', "out.jsonl", "rows.jsonl, line 2: not valid JSON"),
        ('{"body": "a"}', "out.jsonl", "rows.jsonl, line 1: no column"),
        ('"a"', "missing/out.jsonl", "Cannot write in"),
        ('"a"', "out.xlsx", "the extension must be one of"),
        ('"a"', "rows.jsonl", "is the input"),
        ('{"custom_id": 1, "url": "/v1/models", "body": {}}', "out.csv", "no CSV form"),
    ],
)
def test_a_fault_is_reported_before_the_model_loads(tmp_path, content, output, message):
    batch = Batch(tmp_path, [], "--overwrite", output=output)
    batch.input.write_text(content)
    assert message in batch.run(expect=2, FAKE_LOAD_ERROR="The load began.")
    assert [path.name for path in tmp_path.iterdir()] == ["rows.jsonl"]


def test_a_failed_start_gives_its_cause_and_leaves_no_file(tmp_path):
    log = Batch(tmp_path, ["a"]).run(expect=2, FAKE_LOAD_ERROR="No such model.")
    assert log.endswith("No such model.\n")
    assert [path.name for path in tmp_path.iterdir()] == ["rows.jsonl"]


def test_a_finished_output_is_replaced_only_when_asked(tmp_path, fake_server):
    batch = Batch(tmp_path, ["a"], "--endpoint", fake_server.url, "--max-tokens", 1)
    batch.output.write_text("precious")
    assert "--overwrite" in batch.run(expect=2)
    assert batch.output.read_text() == "precious"
    batch.run("--overwrite")
    assert batch.results()[0]["output"] == [counted(1)]


def test_an_endpoint_that_cannot_do_the_batch_fails_no_row(tmp_path):
    batch = Batch(tmp_path, ["a"], "--max-tokens", 1)
    with reserved_port() as port:
        assert "cannot be reached" in batch.run("--endpoint", f"http://127.0.0.1:{port}", expect=2)
    with serve(FAKE, PODLLM_API_KEY="right-key") as server:
        batch.flags += ("--endpoint", server.url)
        assert "missing or wrong" in batch.run("--api-key", "wrong-key", expect=2)
        assert "PODLLM_API_KEY) is missing" in batch.run(expect=2, RUNPOD_API_KEY="right-key")
        log = batch.run("--model", "other", expect=2, PODLLM_API_KEY="right-key")
        assert "serves fake, not other" in log
        batch.run("--model", "adapter", "--overwrite", PODLLM_API_KEY="right-key")  # Not listed.
        batch.flags += ("--overwrite",)
        batch.run("--api-key", "right-key")


def test_a_terminal_gets_a_bar(tmp_path, fake_server):
    batch = Batch(tmp_path, ["slow"] * 4)
    flags = ["--output", batch.output, "--endpoint", fake_server.url, "--max-tokens", "5"]
    screen, terminal = pty.openpty()
    with open(screen, "rb", buffering=0) as shown, open(terminal, "wb") as errors:
        subprocess.run(
            [sys.executable, *FAKE_BATCH, batch.input, *flags],
            cwd=tmp_path,
            env=child_environment(PYTHONPATH=ROOT, TERM="xterm"),
            stderr=errors,
            check=True,
        )
        os.set_blocking(screen, False)
        text = b"".join(iter(lambda: shown.read(4096), None)).decode()
    assert "━" in text
    assert "4/4 rows" in text
    assert "tokens/s, 0:00:00 left" in text


@pytest.mark.parametrize(
    ("redirection", "row", "code"),
    [("2>/dev/full", "a", 0), (">/dev/full", "a", 0), (">&- 2>&-", "a", 0), ("2>/dev/full", "", 2)],
)
def test_the_exit_code_is_true_when_nothing_can_be_printed(
    tmp_path, fake_server, redirection, row, code
):
    batch = Batch(tmp_path, [row])
    flags = ["--output", batch.output, "--endpoint", fake_server.url, "--max-tokens", 1]
    command = ["-c", f'"$@" {redirection}', "sh", sys.executable, *FAKE_BATCH, batch.input, *flags]
    with Process(*command, program="sh", cwd=tmp_path, PYTHONUNBUFFERED="") as process:
        assert process.wait() == code, process.log
    assert batch.output.exists() == (code == 0)


def test_a_link_to_an_output_that_is_being_written_is_refused(tmp_path, fake_server):
    batch = Batch(tmp_path, ["stall"], "--endpoint", fake_server.url)
    with batch.start("--max-tokens", 2) as first:
        first.wait_for("Waiting for a worker")
        batch.output = tmp_path / "link.jsonl"
        batch.output.symlink_to("out.jsonl")
        assert "Another podllm batch" in batch.run("--max-tokens", 1, "--overwrite", expect=2)
