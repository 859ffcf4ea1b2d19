import csv
import errno
import json

import pytest
from pyarrow import parquet

from podllm.batch.output import write_output
from podllm.batch.output.table import Layout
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


@pytest.mark.parametrize(
    "text", ["=1+1", "+1", "-A1", "@SUM(A1)", "\t=1", " =1", "-1+1", "-5 apples"]
)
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


@pytest.mark.parametrize(
    "text",
    ["a;=1+1", 'a;"@SUM(A1)', ["a;-A1"], "a;b\n=1+1;c", "\r+1", "a\n- SUM(A1)", "a\n-2+cmd|x"],
)
def test_no_formula_appears_where_a_spreadsheet_splits_at_semicolons(tmp_path, text):
    as_csv(tmp_path, {**ANSWERED, "metadata": {"x;=1": text}})
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        cells = [cell for line in csv.reader(file, delimiter=";") for cell in line]
    assert not [cell for cell in cells if cell.lstrip('"').startswith(("=", "@", "-"))]


@pytest.mark.parametrize("text", ["-5", " -0.25", "-1e-3", "Do:\n- this (now)\n---\n-5 points"])
def test_a_negative_number_and_a_list_stay_as_they_are(tmp_path, text):
    line, _ = as_csv(tmp_path, {**ANSWERED, "output": [text, ""]})
    assert line["output"] == text


FIELDS = {
    "label": {"$ref": "#/$defs/Label"},
    "score": {"type": "number"},
    "due": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
    "tags": {"type": "array"},
    "id": {"type": "boolean"},
}
LAYOUT = Layout(schema={"properties": FIELDS, "$defs": {"Label": {"type": "string"}}})
PARSED = {"label": "spam", "score": 1, "due": None, "tags": ["a"], "id": True}


def as_parquet(tmp_path, results, layout=None):
    write_output(tmp_path / "out.parquet", lambda: results, layout)
    return parquet.read_table(tmp_path / "out.parquet")


def test_a_schemas_fields_are_typed_columns(tmp_path):
    table = as_parquet(tmp_path, [FAILED] * 300 + [{**ANSWERED, "parsed": [PARSED] * 2}], LAYOUT)
    names = ["label", "score", "due", "tags", "parsed.id", "id", "metadata.score"]
    types = ["string", "double", "int64", "list<element: string>", "bool", "string", "int64"]
    assert [str(table[name].type) for name in names] == types
    assert [table[name][-1].as_py() for name in names] == ["spam", 1, None, ["a"], True, "a", -1]
    assert table["error"].to_pylist() == ["Empty."] * 300 + [None] * 2


@pytest.mark.parametrize(
    ("first", "last", "stored"),
    [
        (1, 2.5, [1.0, 2.5]),
        (1, "a", ["1", "a"]),
        ([], [1], [[], [1]]),
        ({}, {}, ["{}", "{}"]),
        ({"a": 1}, {"b": "x"}, [{"a": 1, "b": None}, {"a": None, "b": "x"}]),
        (2**60 + 1, 0.5, [str(2**60 + 1), "0.5"]),
        (1, 10**30, ["1", str(10**30)]),
    ],
)
def test_a_column_whose_values_change_their_type_loses_none(tmp_path, first, last, stored):
    results = [{**FAILED, "metadata": {"x": value}} for value in [first] * 256 + [last]]
    assert as_parquet(tmp_path, results)["metadata.x"].to_pylist()[-2:] == stored


def test_embeddings_are_lists_of_float32(tmp_path):
    result = {"index": 0, "id": 1, "input": "a", "embedding": [0.5, 1.0]}
    table = as_parquet(tmp_path, [result], Layout(embeds=True))
    assert table.to_pylist() == [{**result, "error": None}]
    assert str(table["embedding"].type) == "list<element: float>"


@pytest.mark.parametrize("extension", ["jsonl", "json", "csv", "parquet"])
def test_a_mended_output_is_what_a_run_without_failures_writes(tmp_path, extension):
    answered = {**ANSWERED, "input": "=1;=2", "parsed": [PARSED] * 2}
    first, second, third = ({**answered, "index": index} for index in range(3))
    whole, mended = tmp_path / f"whole.{extension}", tmp_path / f"mended.{extension}"
    write_output(whole, lambda: [first, second, third], LAYOUT)
    write_output(mended, lambda: [first, FAILED, third], LAYOUT)
    write_output(mended, lambda: [second], LAYOUT, mending=True)
    assert mended.read_bytes() == whole.read_bytes()


def test_a_replaced_output_keeps_its_mode_also_while_it_is_written(tmp_path):
    output, modes = tmp_path / "out.jsonl", set()

    def results():
        modes.update(file.stat().st_mode & 0o777 for file in tmp_path.iterdir())
        return [ANSWERED]

    output.touch()
    output.chmod(0o640)
    write_output(output, results)
    assert modes == {output.stat().st_mode & 0o777} == {0o640}
