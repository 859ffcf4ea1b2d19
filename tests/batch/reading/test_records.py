"""What a record means: well-known shapes, templates and system prompts."""

import csv
import json
import re
from functools import partial

import pyarrow
import pytest
from pyarrow import parquet

from podllm.batch.output import write_output
from podllm.batch.output.table import Layout
from podllm.batch.reading.data_set import DataSet
from podllm.batch.reading.records import RowReader
from podllm.batch.reading.shapes import NO_INSTRUCTION
from podllm.batch.reading.template import Template
from podllm.errors import InvalidRequest


def turn(role, content):
    return {"role": role, "content": content}


HI, HELLO, BRIEF = turn("user", "Hi"), turn("assistant", "Hello"), turn("system", "Be brief")
SHAREGPT = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]
TASK = {"instruction": "Translate.", "input": "Late.", "output": "Tard."}
WHOLE_EXAMPLE = "### Instruction: Translate. ### Input: Late. ### Response: Tard."


@pytest.fixture
def data(tmp_path):
    def data(*records, extension="jsonl", template=None, **reading):
        path = tmp_path / f"rows.{extension}"
        if extension == "parquet":
            parquet.write_table(pyarrow.Table.from_pylist(list(records)), path)
        elif extension == "csv":
            with path.open("w", newline="") as file:
                table = csv.writer(file)
                table.writerow(records[0])
                for record in records:
                    table.writerow(
                        v if isinstance(v, str) else json.dumps(v) for v in record.values()
                    )
        else:
            path.write_text("\n".join(map(json.dumps, records)))
        return DataSet(path, RowReader(template=template and Template.read(template), **reading))

    return data


every_format = pytest.mark.parametrize("extension", ["jsonl", "csv", "parquet"])


@every_format
@pytest.mark.parametrize(
    ("record", "prompt", "metadata"),
    [
        (TASK, "Translate.\n\nLate.", {"output": "Tard."}),
        ({"instruction": "Name a knot.", "input": ""}, "Name a knot.", {}),
        ({"Instruction": "Who?", "context": "Ann."}, "Who?\n\nAnn.", {}),
        (
            {**TASK, "text": WHOLE_EXAMPLE},
            "Translate.\n\nLate.",
            {"output": "Tard.", "text": WHOLE_EXAMPLE},
        ),
        ({"instruction": "Sum up", "prompt": "Sum up: a"}, "Sum up: a", {"instruction": "Sum up"}),
        ({"messages": [BRIEF, HI, HELLO]}, [BRIEF, HI], {"reference": "Hello"}),
        ({"conversations": SHAREGPT * 2}, [HI, HELLO, HI], {"reference": "Hello"}),
        ({"turns": ["Hi", "Hi"], "category": "x"}, [HI, HI], {"category": "x"}),
        ({"system": "Be brief", "prompt": "Hi"}, [BRIEF, HI], {}),
        ({"system_prompt": "Be brief", "question": "Hi"}, [BRIEF, HI], {}),
        ({"system": "", "prompt": "Hi"}, "Hi", {}),
        ({"messages": "See you at 5"}, "See you at 5", {}),
    ],
)
def test_a_well_known_shape_is_read_as_it_is_meant(data, extension, record, prompt, metadata):
    (row,) = data(record, extension=extension).rows()
    assert (row.problem, row.input, row.metadata) == (None, prompt, metadata)


def test_alpacas_history_comes_before_its_instruction(data):
    (row,) = data({"instruction": "Hi", "history": [["Hi", "Hello"]], "system": "Be brief"}).rows()
    assert row.input == [BRIEF, HI, HELLO, HI]


def test_a_fine_tuning_row_keeps_its_tools_and_its_reference_call(data):
    call = {"role": "assistant", "tool_calls": [{"id": "a"}]}
    (row,) = data({"messages": [HI, call], "tools": [{}], "parallel_tool_calls": False}).rows()
    assert row.fields == {"messages": [HI], "tools": [{}], "parallel_tool_calls": False}
    assert row.metadata == {"reference": [call]}


@every_format
def test_one_row_with_two_meanings_stops_the_batch_and_names_the_choices(data, extension):
    rows = {"instruction": "", "text": "Fine"}, {"instruction": "Sum up", "text": "Rain"}
    with pytest.raises(InvalidRequest, match=r'--column.*--template "\{instruction\} \{text\}"'):
        data(*rows, extension=extension).survey()


@pytest.mark.parametrize(
    ("record", "problem"),
    [
        ({"conversations": [{"from": "narrator", "value": "a"}]}, 'from "narrator"'),
        ({"conversations": [{"from": "human"}]}, "must have role and content, or from and value"),
        ({"messages": [turn("user", None), HELLO]}, "the last user turn is empty"),
        ({"messages": [HELLO]}, "the prompt is empty"),
        ({"messages": "[{'role': 'user'}]"}, "looks like a conversation, but is not JSON"),
        ({"prompt": ["a", "b"]}, "call the column turns"),
        ({"prompt": "a", "messages": [HI]}, "--column prompt or --column messages"),
        ({"prompt": [1, 2], "system": "a"}, "not token ids"),
        ({"turns": 3, "body": "a"}, "no column is named prompt"),
    ],
)
def test_a_row_that_cannot_be_read_says_why(data, record, problem):
    with pytest.raises(InvalidRequest, match=problem):
        data(record).survey()


@every_format
def test_a_template_is_filled_once_and_keeps_every_column(data, extension):
    record = {"id": "a", "Title": "{body} {0} }", "body": "\\1", "price.net": 7}
    template = '{title}: {body} {{"n": {price.net}}}'
    (row,) = data(record, extension=extension, template=template).rows()
    assert (row.id, row.input) == ("a", '{body} {0} }: \\1 {"n": 7}')
    assert [*row.metadata] == ["Title", "body", "price.net"]


@every_format
@pytest.mark.parametrize("template", ["{titel} {body}", "{body} {titel}"])
def test_an_unknown_column_is_refused_with_the_known_ones(data, extension, template):
    with pytest.raises(InvalidRequest, match=r"\{titel\}.*found: 'title', 'body'"):
        data({"title": "a", "body": "b"}, extension=extension, template=template).survey()


@pytest.mark.parametrize(("text", "message"), [("{a} {", "a lone {"), ("{{a}}", "names no column")])
def test_a_template_that_cannot_be_meant_is_refused(text, message):
    with pytest.raises(InvalidRequest, match=message):
        Template.read(text)


def test_a_template_alone_is_no_prompt(data):
    some, none = data({"a": None, "b": 0}, {"a": None, "b": " "}, template="<{a}{b}>").rows()
    assert (some.input, none.problem) == ("<0>", "every cell that the template names is empty.")


def test_the_commands_system_prompt_gives_way_to_a_rows_own(data):
    records = "Hi", [HI], {"system": "Be brief", "prompt": "Hi"}, [BRIEF, HI]
    common = turn("system", '{"a": 1}')
    inputs = [row.input for row in data(*records, system='{"a": 1}').rows()]
    assert inputs == [[common, HI], [common, HI], [BRIEF, HI], [BRIEF, HI]]


def test_a_system_column_goes_first_in_a_conversations_own_system_turn(data):
    other, same = ({"system": text, "messages": [BRIEF, HI]} for text in ("Be kind", "Be brief"))
    inputs = [row.input for row in data(other, same).rows()]
    assert inputs == [[turn("system", "Be kind\n\nBe brief"), HI], [BRIEF, HI]]


def test_beside_a_named_column_a_system_column_is_sent_only_when_named_too(data):
    record = {"system": "Be brief", "body": "Hi"}
    survey = data(record, column="body").survey()
    assert survey.example.input == "Hi"
    assert 'system is not sent. To send it, add --system "{system}"' in survey.notes[0]
    assert data(record, column="body", system="{system}").survey().example.input == [BRIEF, HI]
    assert not data(record, template="{body} on {system}").survey().notes


def test_azures_urls_are_understood_and_a_repeated_custom_id_is_pointed_out(data):
    lines = [{"custom_id": name, "url": "/chat/completions", "body": {}} for name in "aba"]
    survey = data(*lines).survey()
    assert survey.example.fields["route"] == "/v1/chat/completions"
    assert survey.notes[0].startswith('rows.jsonl, line 3: the custom_id "a" is used again')


def test_a_role_that_templates_do_not_know_is_pointed_out(data):
    assert 'the role "user."' in data([turn("user.", "Hi")]).survey().notes[0]


def test_a_table_of_ids_alone_has_no_prompts(data):
    with pytest.raises(InvalidRequest, match="no column is named prompt"):
        data({"id": "1"}, extension="csv").survey()


@every_format
@pytest.mark.parametrize(
    ("record", "template"),
    [
        ({"context": "It is in the shed.", "question": "Where?"}, "{context} {question}"),
        ({"question": "Which?", "choices": ["oak", "ash"], "answer": 1}, "{question} {choices}"),
        ({"question": "Which?", "A": "oak", "B": 7}, "{question} {A} {B}"),
        ({"question": "Which?", "option_1": "oak"}, "{question} {option_1}"),
        ({"question": "Why?", "report": "The pump ran dry."}, "{question} {report}"),
        ({"prompt": "Put into Dutch:", "input": "Rain"}, "{prompt} {input}"),
        ({"prompt": "Review this:", "code": "x = y + z"}, "{prompt} {code}"),
        ({"question": "Which?", "answer_a": "oak"}, "{question} {answer_a}"),
        ({"instruction": "Sum up", "source": "It rained " * 4}, "{instruction} {source}"),
        ({"question": "Why?", "hint": "", "context": "Rain"}, "{question} {hint} {context}"),
        ({"title": "Floods", "text": "It rained."}, "{title} {text}"),
        ({"instruction": "Count.", "sql_context": "t(a)"}, "{instruction} {sql_context}"),
    ],
)
def test_half_a_prompt_stops_the_batch_with_a_template_that_sends_it_all(
    data, extension, record, template
):
    with pytest.raises(InvalidRequest, match="may belong to the prompt") as stop:
        data(record, extension=extension).survey()
    as_turn = " --apply-chat-template" if {"question", "instruction"} & {*record} else ""
    assert f'use --template "{template}"{as_turn}. To send only' in stop.value.message
    whole = data(record, extension=extension, template=template).survey().example.input
    assert {*re.findall(r"\w+", whole)} >= {*re.findall(r"\w+", str([*record.values()]))} - {"1"}
    column = re.search('--column "(.+?)"', stop.value.message)[1]
    assert data(record, extension=extension, column=column).survey().example.input == record[column]


@pytest.mark.parametrize(
    "record",
    [
        {"question": "Why?", "answer": "The pump ran dry.", "subject": "high school physics"},
        {"question": "Why?", "context": "", "choices": [], "level": "hard"},
        {"prompt": "Why?", "reviewer": "one of the night shift"},
        {"prompt": "Why?", "test": "def check(): assert f(1)", "kwargs": [{"words": 9}]},
        {"question": "Why?", "asked_by": "Ann van Dam", "keywords": ["a"], "note": "ask on Monday"},
        {"instruction": "Why?", "generator": "text davinci 003"},
    ],
)
def test_answers_labels_and_empty_cells_stop_nothing(data, record):
    assert data(record).survey().example.input == "Why?"


def test_the_advised_flags_keep_a_rows_system_prompt(data):
    with pytest.raises(InvalidRequest, match=r'-template --system "\{system_prompt\}". To send'):
        data({"system_prompt": "Be brief", "question": "Why?", "context": "Rain"}).survey()


@every_format
def test_a_conversation_is_never_advised_into_a_template(data, extension):
    read = partial(data, {"messages": [HI], "context": "Be brief"}, extension=extension)
    with pytest.raises(InvalidRequest, match=r'add --system "\{context\}".*--column "messages"'):
        read().survey()
    assert read(system="{context}").survey().example.input == [BRIEF, HI]
    with pytest.raises(InvalidRequest, match="put it in a turn"):
        data({"messages": [HI], "functions": [{"name": "f"}]}, extension=extension).survey()


@every_format
@pytest.mark.parametrize("beside", [{"prompt": "Hi"}, {"title": "A greeting"}])
def test_a_conversation_is_whole_without_its_title_or_a_copy_of_its_start(data, extension, beside):
    record = {**beside, "messages": [HI, HELLO, turn("user", "Why?")]}
    row = data(record, extension=extension).survey().example
    assert (row.input, row.metadata) == (record["messages"], beside)


def test_an_input_without_its_instruction_fails(data):
    rows = data({"input": "a"}, TASK, {"instruction": " ", "input": "b"}).rows()
    assert [row.problem for row in rows] == [NO_INSTRUCTION, None, NO_INSTRUCTION]


@pytest.mark.parametrize(
    ("record", "options"),
    [
        ({"text": "Hi", "temperature": 1.5, "n": 3}, {"temperature": 1.5, "n": 3}),
        ({"prompt": "Hi", "stop": "Quay", "line": 9}, {"stop": "Quay"}),
        ({"conversation": [HI], "model": "vicuna"}, {"model": "vicuna"}),
    ],
)
def test_data_that_could_be_options_stops_the_batch_until_a_flag_says_which(data, record, options):
    with pytest.raises(InvalidRequest, match=r"--row-options.*--no-row-options"):
        data(record).survey()
    assert data(record, row_options=True).survey().example.fields.items() > options.items()
    as_data = data(record, row_options=False).survey().example
    assert len(as_data.fields) == 1
    assert as_data.metadata.items() >= options.items()


@pytest.mark.parametrize(
    "record",
    [
        {"id": 1, "prompt": "Hi", "n": 3, "metadata": {"by": "me"}},
        {"input": {"prompt": "Hi", "n": 3}, "policy": {}},
    ],
)
def test_a_row_that_is_only_a_job_keeps_its_options(data, record):
    assert data(record).survey().example.fields == {"prompt": "Hi", "n": 3}


@every_format
def test_a_system_column_beside_other_data_stops_the_batch_until_a_flag_says_which(data, extension):
    read = partial(data, {"system": "Be brief", "text": "Hi"}, extension=extension)
    with pytest.raises(InvalidRequest, match=r'--system "{system}".*--column "text"'):
        read().survey()
    assert read(system="{system}").survey().example.input == [BRIEF, HI]
    assert read(row_options=False).survey().example.input == "Hi"


@every_format
def test_sharegpts_tools_calls_and_results_become_openais(data, extension):
    function = {"name": "depth", "parameters": {"type": "object"}}
    steps = {
        "human": "Hi",
        "function_call": '{"name": "depth", "arguments": {"bay": 2}}',
        "observation": "9 m",
        "gpt": "Nine.",
    }
    turns = [{"from": name, "value": value} for name, value in steps.items()]
    record = {"conversations": turns, "tools": json.dumps([function])}
    (row,) = data(record, extension=extension).rows()
    _, call, result = row.input
    assert row.fields["tools"] == [{"type": "function", "function": function}]
    assert call["tool_calls"][0]["function"] == {"name": "depth", "arguments": '{"bay": 2}'}
    assert result == {"role": "tool", "content": "9 m", "tool_call_id": call["tool_calls"][0]["id"]}
    assert row.metadata == {"reference": "Nine."}


def test_a_last_turn_that_is_to_be_continued_is_no_reference(data):
    (row,) = data({"messages": [HI, HELLO], "continue_final_message": True}).rows()
    assert (row.input, row.metadata) == ([HI, HELLO], {})


@pytest.mark.parametrize(
    ("line", "route", "body"),
    [
        ({"params": {"model": "claude-x", "messages": [HI]}}, "/v1/messages", {"messages": [HI]}),
        ({"body": {"messages": [HI]}}, "/v1/chat/completions", {"messages": [HI]}),
        ({"body": {"prompt": "Hi"}}, "/v1/completions", {"prompt": "Hi"}),
    ],
)
def test_other_providers_lines_find_their_route(data, line, route, body):
    (row,) = data({"custom_id": "a", **line}).rows()
    assert (row.id, row.fields["route"], row.fields["body"]) == ("a", route, body)


@every_format
def test_a_template_reaches_into_a_cell(data, extension):
    record = {"trees": ["oak", "ash"], "by": {"Name": "Ann"}, "file": "a.png"}
    read = partial(data, record, extension=extension)
    (row,) = read(template="{trees[0]} {trees[-1]} {by.name} {file:text}").rows()
    assert row.input == "oak ash Ann a.png"
    assert read(column="by.name").survey().example.input == "Ann"
    with pytest.raises(InvalidRequest, match=r"trees\[2\] leads nowhere: 2 is not in a list of 2"):
        read(template="{trees[2]}").survey()


@pytest.mark.parametrize("extension", ["jsonl", "json", "csv", "parquet"])
def test_a_batchs_output_feeds_the_next_and_a_failed_row_stays_failed(tmp_path, extension):
    shared = {"input": "Hi", "metadata": {"by": "Ann"}}
    answer = {"output": ["{}"], "finish_reason": ["stop"], "usage": {"input": 1, "output": 1}}
    results = [
        {"index": 0, "id": "a", **shared, **answer, "parsed": [{"team": "sales", "id": "x"}]},
        {"index": 1, "id": "b", **shared, "error": {"message": "It was cut off."}},
    ]
    layout = Layout(schema={"properties": {"team": {"type": "string"}, "id": {"type": "string"}}})
    write_output(path := tmp_path / f"first.{extension}", lambda: results, layout)
    template = Template.read("{parsed.team} {parsed.id} {metadata.by} {metadata.id} {output}")
    fed, failed = DataSet(path, RowReader(template=template)).rows()
    assert (fed.id, fed.input) == ("a", "sales x Ann a {}")
    assert failed.problem == "it failed in the batch that wrote this file: It was cut off."
    assert [row.problem for row in DataSet(path, RowReader("input")).rows()] == [None, None]
