import csv
import errno
import json

import pytest

from podllm.batch.output import write_output
from podllm.errors import ServerError

ANSWERED = {
    "index": 0,
    "id": "a",
    "input": "é\u2028\n",
    "output": ["one", "two"],
    "finish_reason": ["stop", "length"],
    "usage": {"input": 3, "output": 4},
    "logprobs": [[-0.5], [-1.0]],
    "metadata": {"topic": "x", "score": -1},
}
FAILED = {"index": 1, "id": None, "input": "", "error": {"message": "Empty.", "code": 400}}


def as_csv(tmp_path, *results):
    write_output(tmp_path / "out.csv", lambda: results)
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_the_extension_picks_json_lines_or_an_array(tmp_path):
    for name in ("out.jsonl", "out.JSON"):
        write_output(tmp_path / name, lambda: [ANSWERED, FAILED])
    lines = (tmp_path / "out.jsonl").read_text("utf-8").splitlines()
    assert list(map(json.loads, lines)) == [ANSWERED, FAILED]
    assert json.loads((tmp_path / "out.JSON").read_bytes()) == [ANSWERED, FAILED]


def test_csv_has_a_line_per_sample_and_counts_a_rows_tokens_once(tmp_path):
    failed, first, second = as_csv(tmp_path, FAILED, ANSWERED)
    assert first == {
        "index": "0",
        "id": "a",
        "input": "é\u2028\n",
        "sample": "0",
        "output": "one",
        "finish_reason": "stop",
        "input_tokens": "3",
        "output_tokens": "4",
        "error": "",
        "metadata.topic": "x",
        "metadata.score": "-1",
        "logprobs": "[-0.5]",
    }
    assert (second["sample"], second["output"], second["output_tokens"]) == ("1", "two", "")
    assert (failed["error"], failed["output"]) == ("Empty.", "")


@pytest.mark.parametrize("text", ["=1+1", "+1", "-A1", "@SUM(A1)", "\t=1", " =1", "\n=1"])
def test_text_that_a_spreadsheet_would_run_stays_text(tmp_path, text):
    line, _ = as_csv(tmp_path, {**ANSWERED, "id": text, "input": text, "output": [text, ""]})
    assert line["id"] == line["input"] == line["output"] == f"'{text}"


def test_a_write_that_fails_leaves_the_earlier_output_and_nothing_else(tmp_path):
    def until_the_disk_is_full():
        yield ANSWERED
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "out.jsonl").write_text("earlier")
    with pytest.raises(ServerError, match=r"Cannot write .*out.jsonl: No space left"):
        write_output(tmp_path / "out.jsonl", until_the_disk_is_full)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"out.jsonl": "earlier"}
