import csv
import datetime
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from podllm.batch.reading.data_set import DataSet
from podllm.batch.reading.records import RowReader
from podllm.errors import InvalidRequest


@pytest.fixture
def read(tmp_path):
    def read(text, column=None):
        (tmp_path / "rows.csv").write_text(text)
        return list(DataSet(tmp_path / "rows.csv", RowReader(column)).rows())

    return read


@pytest.mark.parametrize(
    "text",
    [
        'id,prompt\n1,"a, b"\n2,c\n',
        "id;prompt\n1;a, b\n2;c\n",
        "id|prompt\n1|a, b\n2|c\n",
        "sep=;\nid;prompt\n1;a, b\n2;c\n",
        ' ID , Question \n1, "a, b"\n2, c\n',
        'Monthly report,\n,\nid,TEXT\n1,"a, b"\n,\n2,c\n',
        'Text\nid,input\n1,"a, b"\n2,c\n',
        '# Exported: today, by hand\nid,prompt,\n1,"a, b",\n2,c,\n',
        '```csv\nid,prompt\n1,"a, b"\n2,c\n```\n',
    ],
)
def test_the_header_is_found_however_it_is_written(read, text):
    rows = [(row.id, row.input, row.metadata) for row in read(text)]
    assert rows == [("1", "a, b", {}), ("2", "c", {})]


@pytest.mark.parametrize("head", ["prompt", "sentence", "My prompts\n\nprompt", "# Note\nsentence"])
def test_a_lone_column_keeps_its_commas_quoted_or_not(read, head):
    rows = read(f'{head}\nOne, two\n"Three, four"\ntext\nfive\n')
    assert [row.input for row in rows] == ["One, two", "Three, four", "text", "five"]


def test_other_columns_are_kept_as_text_and_set_no_options(read):
    (row,) = read("text,prompt,n,n,\nx,y,007,2,z\n")
    assert row.fields == {"prompt": "y"}
    assert row.metadata == {"text": "x", "n": "007", "n 4": "2", "column 5": "z"}


def test_a_named_column_wins_in_any_letter_case(read):
    assert read("prompt,Short Form\nx,y\n", "short form")[0].input == "y"


def test_a_row_with_too_many_cells_or_no_prompt_fails_alone(read):
    split, empty, fine = read('id,prompt\n1,Hello, world\n2,\n3,"two\nlines"\n')
    assert "header has 2 cells and this row 3" in split.problem
    assert (empty.place, empty.problem) == ("rows.csv, line 3", "the prompt is empty.")
    assert (fine.input, fine.problem) == ("two\nlines", None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,body\n1,question\n2,x\n", "line 1: no column .*'id', 'body'.*--column"),
        ("Report\n\nid,body\n1,x\n2,y\n", "line 3: no column .*'id', 'body'"),
        ("What is this?\nAnd that?\n", "line 1: 'What is this.' may be a title or a prompt"),
        ("Report\n\nsentence\nWhat is this?\n", "line 1: 'Report' may be a title"),
        ("prompt,Prompt\nx,y\n", "line 1: two columns"),
        ('id,prompt\n1,x\n2,"never closed\n3,y\n', "line 3: a cell begins with a double quote"),
        ('id,prompt\n1,"Hi" she said\n', "line 2: a cell begins with a double quote"),
        ("Lovely hotel\nCold soup\n", "line 1: 'Lovely hotel' may be .*--column \"Lovely hotel"),
        ("oak\nash\n", "line 1: 'oak' may be a title or a prompt"),
        ("id,text,tag\n1,It broke\nin two,bad\n", "line 2: the header has 3 cells and this row 2"),
        ("id,text\n1,It broke\nin two\n", "line 3: the header has 2 cells and this row 1"),
        ('by\ttext\nAnn\t"Good\nBo\tIt is 9"\n', "line 2: a double quote joins the lines up to 3"),
        ('id,text\nT1,"Good\nT2,So so\nT3,It is 9"\n', "line 2: a double quote joins .* up to 4"),
    ],
)
def test_an_unclear_table_is_refused_with_its_line(read, text, message):
    with pytest.raises(InvalidRequest, match=f"rows.csv, {message}"):
        read(text)


@given(
    prompts=st.lists(st.text(" \n\r\t,;|\"'#=aé0", min_size=1).filter(str.strip), min_size=1),
    delimiter=st.sampled_from(",;\t"),
)
def test_whatever_a_csv_writer_wrote_is_read_back(tmp_path_factory, prompts, delimiter):
    # Such a cell could as well be two rows with a stray quote each, which stops the batch.
    looks_like_a_row = r"[\r\n].*\t" if delimiter == "\t" else rf"[\r\n]0+{delimiter}"
    assume(not any(re.search(looks_like_a_row, prompt) for prompt in prompts))
    path = tmp_path_factory.getbasetemp() / "written.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([("id", "prompt"), *enumerate(prompts)])
    assert [row.input for row in DataSet(path).rows()] == prompts


def test_parquet_gives_prompts_conversations_and_json_metadata(tmp_path):
    turn = {"role": "user", "content": "Hi"}
    day = datetime.date(2024, 1, 2)
    pq.write_table(pa.table({"Text": ["a", None], "day": [day, None]}), tmp_path / "a.parquet")
    pq.write_table(pa.table({"id": [7], "messages": [[turn]]}), tmp_path / "b.parquet")
    text, null, chat = DataSet(tmp_path).rows()
    assert (text.fields, text.metadata) == ({"prompt": "a"}, {"day": "2024-01-02"})
    assert (null.place, null.problem) == ("a.parquet, row 2", "the prompt is empty.")
    assert (chat.id, chat.fields) == (7, {"messages": [turn]})


def test_parquet_without_the_column_or_damaged_is_refused(tmp_path):
    path = tmp_path / "rows.parquet"
    pq.write_table(pa.table({"a": [1], "b": [2]}), path)
    with pytest.raises(InvalidRequest, match=r"rows.parquet: no column .*'a', 'b'"):
        DataSet(path).survey()
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InvalidRequest, match="cannot be read as Parquet"):
        DataSet(path).survey()


def test_parquets_binary_text_is_text(tmp_path):
    pq.write_table(pa.table({"text": ["é".encode(), b"\xff\xfe"]}), tmp_path / "rows.parquet")
    text, other = DataSet(tmp_path).rows()
    assert text.input == "é"
    assert "neither UTF-8 text nor known media" in other.problem
