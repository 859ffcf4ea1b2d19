import gzip

import pytest

from podllm.batch.reading.data_set import DataSet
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
        ("rows.xlsx", b"PK\x03\x04", "the extension must be one of"),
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
