import bz2
import datetime
import gzip
import io
import json
import lzma
import re
import sys
import zipfile

import openpyxl
import pyarrow
import pytest

from podllm.batch.reading.data_set import DataSet
from podllm.batch.reading.records import RowReader
from podllm.errors import InvalidRequest


def test_a_folder_is_its_data_files_in_order_of_name(tmp_path):
    files = {"b.csv": "prompt\nc", "a.txt": "a\nb", ".hidden.txt": "x", "notes.md": "x"}
    for name, text in {**files, "out.jsonl": '"x"'}.items():
        (tmp_path / name).write_text(text)
    data = DataSet(tmp_path, skip={tmp_path / "out.jsonl"})
    assert [(row.index, row.input) for row in data.rows()] == [(0, "a"), (1, "b"), (2, "c")]
    assert data.survey().notes == [f"{tmp_path / 'notes.md'} is not a data file, and is left out."]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("rows.txt", b"\n\n", "holds no rows"),
        ("rows.csv", b"id,prompt\n", "holds no rows"),
        ("rows.docx", b"PK\x03\x04", "the extension must be one of"),
        ("rows.xlsx", b"PK\x03\x04", "cannot be read as a workbook"),
        ("rows.txt.gz", gzip.compress(b"a" * 99, mtime=0)[:-9], "cannot be unpacked as gzip"),
        ("rows.txt", b'a\n{"prompt": "b"}', "line 2: .* JSON object.*jsonl.*--column line"),
        ("rows.jsonl", b'{"key": "a", "request": {"contents": []}}', "Gemini's batch format"),
        ("rows.jsonl", b'{"recordId": "a", "modelInput": {}}', "Bedrock's batch format"),
        ("rows.jsonl", gzip.compress(b'"a"', mtime=0), "is an archive"),
        ("rows.jsonl", b'{"body": "a"}\n{"body": "b"}', "rows.jsonl, line 1: no column"),
    ],
)
def test_a_file_without_a_usable_row_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InvalidRequest, match=message):
        DataSet(tmp_path / name).survey()


def test_a_file_that_changes_during_the_run_gives_no_row_of_the_new_one(tmp_path):
    path = tmp_path / "rows.txt"
    path.write_text("old\n" * 50_000)
    rows = DataSet(path).rows()
    seen = {next(rows).input}
    path.write_text("newer\n" * 50_000)
    with pytest.raises(InvalidRequest, match="changed while it was being read"):
        seen.update(row.input for row in rows)
    assert seen == {"old"}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def prompts(*paths, **choice):
    return [row.input for row in DataSet(list(map(str, paths)), **choice).rows()]


def test_notes_and_earlier_outputs_in_a_folder_are_no_prompts(tmp_path):
    result = {"index": 0, "id": None, "input": "old", "output": ["x"], "finish_reason": ["stop"]}
    table = "index,id,input,sample,output,finish_reason,error\n0,,old,0,x,stop,\n"
    notes = dict.fromkeys(("README.txt", "LICENSE.txt", "licence-data.txt"), "Mine")
    write(tmp_path, {"a.txt": "a", "first.jsonl": json.dumps(result), "first.csv": table, **notes})
    assert prompts(tmp_path) == ["a"]
    assert len(DataSet(tmp_path).survey().notes) == 5


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("data/train-00000-of-00001.txt", "data/test-00000-of-00001.txt"),
        ("train/rows.txt", "test/rows.txt"),
        ("fish_train.txt", "fish_test.txt"),
    ],
)
def test_splits_are_joined_only_when_asked(tmp_path, train, test):
    write(tmp_path, {train: "a", test: "b", "README.md": "# Fish"})
    for split in (None, "dev"):
        with pytest.raises(
            InvalidRequest, match=r"splits 'test', 'train'. Choose one with --split"
        ):
            DataSet(tmp_path, split=split)
    assert prompts(tmp_path, split="test") == ["b"]
    assert prompts(tmp_path, split="train+test") == ["a", "b"]
    assert prompts(tmp_path / test, tmp_path / train) == ["b", "a"]


@pytest.mark.parametrize("flag", ["split", "subset"])
def test_a_choice_that_a_file_does_not_offer_is_refused(tmp_path, flag):
    write(tmp_path, {"a.txt": "a"})
    for path in (tmp_path, tmp_path / "a.txt"):
        with pytest.raises(InvalidRequest, match=f"--{flag}"):
            DataSet(path, **{flag: "test"})


@pytest.mark.parametrize(
    ("suffix", "compress"),
    [
        ("gz", gzip.compress),
        ("bz2", bz2.compress),
        ("xz", lzma.compress),
        ("zst", lambda data: pyarrow.compress(data, "zstd", asbytes=True)),
    ],
)
def test_a_compressed_file_is_read_as_its_content(tmp_path, suffix, compress):
    for name, text in {"a.jsonl": '"a"', "b.CSV": "id;text\n1;é", "c.txt": "c"}.items():
        (tmp_path / f"{name}.{suffix}").write_bytes(compress(text.encode()))
    assert prompts(tmp_path) == ["a", "é", "c"]


def test_a_line_of_json_is_a_text_where_that_is_asked_for(tmp_path):
    write(tmp_path, {"a.txt": '{"level": "warn"}'})
    assert prompts(tmp_path, reader=RowReader("line")) == ['{"level": "warn"}']


def test_a_workbook_is_read_as_a_table_and_its_sheets_are_not_joined(tmp_path, monkeypatch):
    book, path = openpyxl.Workbook(), tmp_path / "rows.xlsx"
    day = datetime.datetime(2024, 3, 1)
    for row in (["Tickets"], [], ["id", "Text", "day"], [7, 'a; "b"\nc', day], [], [8, 12]):
        book.active.append(row)
    book.create_sheet("Empty")
    book.save(path)
    first, second = DataSet(path).rows()
    assert (first.id, first.input, first.metadata) == ("7", 'a; "b"\nc', {"day": "2024-03-01"})
    assert (second.input, second.place) == ("12", "rows.xlsx, row 6")

    for row in (["prompt"], ["more"]):
        book["Empty"].append(row)
    book.save(path)
    with pytest.raises(InvalidRequest, match=r"sheets 'Sheet', 'Empty'. Choose one with --subset"):
        prompts(path)
    assert prompts(path, subset="Empty") == ["more"]

    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(InvalidRequest, match=r"install podllm.datasets"):
        prompts(path)


def workbook_with_a_formula(path, cell, is_marked):
    """Write a table whose last cell, B2, is this XML."""
    book = openpyxl.Workbook()
    book.calculation.fullCalcOnLoad = is_marked
    for row in (["prompt", "count"], ["a", "=1-1"]):
        book.active.append(row)
    book.save(saved := io.BytesIO())
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            target.writestr(name, re.sub('<c r="B2".*?</c>', cell, source.read(name).decode()))
    return path


@pytest.mark.parametrize(
    ("cell", "is_marked", "value"),
    [
        ('<c r="B2"><f>1-1</f><v>0</v></c>', False, "0"),
        ('<c r="B2"><f>1+1</f><v>2</v></c>', True, "2"),
        ('<c r="B2" t="str"><f>""</f><v></v></c>', False, ""),
        ('<c r="B2"><v>0</v></c>', True, "0"),
    ],
)
def test_a_formula_is_read_as_its_saved_result(tmp_path, cell, is_marked, value):
    (row,) = DataSet(workbook_with_a_formula(tmp_path / "rows.xlsx", cell, is_marked)).rows()
    assert row.metadata == {"count": value}


@pytest.mark.parametrize(("result", "is_marked"), [("", False), ("<v/>", True), ("<v>0</v>", True)])
def test_a_formula_that_was_never_calculated_is_refused(tmp_path, result, is_marked):
    cell = f'<c r="B2"><f>1+1</f>{result}</c>'
    with pytest.raises(InvalidRequest, match=r"rows.xlsx, cell B2: the formula has no saved"):
        prompts(workbook_with_a_formula(tmp_path / "rows.xlsx", cell, is_marked))
