import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from podllm.batch.reading.data_set import DataSet
from podllm.batch.reading.json_scanner import JsonScanner
from podllm.batch.reading.records import RowReader
from podllm.errors import InvalidRequest

USER = {"role": "user", "content": "Hi"}


@pytest.fixture
def read(tmp_path):
    def read(content, name="rows.json", column=None):
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return list(DataSet(tmp_path / name, RowReader(column)).rows())

    return read


@pytest.mark.parametrize("name", ["rows.json", "rows.jsonl"])
@pytest.mark.parametrize(
    "text",
    [
        '"a"\n{"prompt": "b"}\n',
        '["a", {"Prompt": "b"}]',
        '{\n "text": "a"\n}\n\ufeff{\n "input": {"prompt": "b"}\n}',
        '{"type": "text_only", "instances": [{"text": "a"}, {"text": "b"}]}',
        '{"instances": [{"input": "a"}, {"input": "b"}], "type": "text2text"}',
    ],
)
def test_the_content_decides_the_form(read, name, text):
    assert [row.fields for row in read(text, name)] == [{"prompt": "a"}, {"prompt": "b"}]


def test_lines_that_are_lists_are_conversations_or_token_ids(read):
    rows = read(f"{json.dumps([USER])}\n[1, 2]\n", "rows.jsonl")
    assert [row.fields for row in rows] == [{"messages": [USER]}, {"prompt": [1, 2]}]


def test_a_row_is_a_job_input_and_its_other_keys_are_kept(read):
    record = {"id": 7, "prompt": "a", "max_tokens": 3, "topic": "x", "metadata": {"by": "me"}}
    (row,) = read([record])
    assert (row.id, row.fields) == (7, {"prompt": "a", "max_tokens": 3})
    assert row.metadata == {"by": "me", "topic": "x"}


def test_with_a_named_column_no_other_key_has_a_meaning(read):
    (row,) = read([{"q": "a", "model": "gpt", "promt": 1}], column="q")
    assert (row.fields, row.problem) == ({"prompt": "a"}, None)
    assert row.metadata == {"model": "gpt", "promt": 1}


def test_a_conversation_gets_its_system_turn_and_loses_its_reference_answer(read):
    turns = [{"Role": "User", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    instances = [{"system": "Be brief", "messages": turns}, {"system": "", "messages": [USER]}]
    first, second = read({"type": "conversation", "instances": instances})
    assert first.input == [{"role": "system", "content": "Be brief"}, USER]
    assert first.metadata == {"reference": "Hello"}
    assert second.input == [USER]


@pytest.mark.parametrize(
    ("record", "problem"),
    [
        (7, "must be a text or an object, got 7"),
        ({"prompt": ""}, "the prompt is empty"),
        ({"body": "a"}, "no column is named prompt"),
        ({"prompt": "a", "max_token": 3}, "'max_token' looks like 'max_tokens'"),
        ({"custom_id": "a", "url": "/v1/completions"}, "body must be an object"),
    ],
)
def test_a_bad_row_says_what_is_wrong_with_it(read, record, problem):
    good, bad = read(f'"fine"\n\n{json.dumps(record)}\n', "rows.jsonl")
    assert good.problem is None
    assert problem in bad.problem
    assert bad.place == "rows.jsonl, line 3"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('"a"\n{"prompt": "b"\n"c"\n', "line 2: not valid JSON .*noticed on line 3"),
        ('"a"\n' * 50_000 + "{'prompt': 'b'}", "line 50001: not valid JSON"),
        ('[\n"a",\n"b"\n', "line 4: not valid JSON .the file ends too early"),
        ('["a"]\n["b"]', "line 2: not valid JSON .more follows"),
        ('"a"\n' + "[" * 100_000, "line 2: not valid JSON .nested too deeply"),
        ('{"type": "image_text", "instances": []}', "text2text or conversation, got image_text"),
    ],
    ids=["unclosed", "late", "cut", "two-arrays", "deep", "type"],
)
def test_broken_json_is_refused_with_its_line(read, text, message):
    with pytest.raises(InvalidRequest, match=message):
        read(text)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@given(st.lists(VALUES, max_size=4))
def test_the_scanner_reads_the_same_wherever_its_buffer_ends(values):
    text = "[\n" + ",\n".join(map(json.dumps, values)) + "]"
    trickle = (text[at : at + 3] for at in range(0, len(text), 3))
    assert list(JsonScanner(trickle, Path("x")).items()) == list(enumerate(values, 2))
