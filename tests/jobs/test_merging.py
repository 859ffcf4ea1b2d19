"""Events are merged only where a client would join their texts anyway."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from podllm.jobs import sse
from podllm.jobs.formats.openai.stream import merge_events


def chat(index=0, choice=None, **delta):
    return {"id": "a", "choices": [{"index": index, "delta": delta, **(choice or {})}]}


def call(index, **function):
    return chat(tool_calls=[{"index": index, "function": function}])


def block(text):
    return {"type": "content_block_delta", "index": 0, "delta": {"partial_json": text}}


def merge(*events):
    return sse.parse_all("".join(merge_events([sse.encode(one, named=True) for one in events])))


def test_each_part_of_an_answer_becomes_one_event():
    def thought(text):
        return chat(reasoning=text, reasoning_content=text)

    end = chat(content="", choice={"finish_reason": "tool_calls"})
    assert merge(
        *(thought("So"), thought(" yes"), chat(content="A"), chat(content="B")),
        *(call(0, name="f"), call(0, arguments='{"text":'), call(0, arguments='"a"}')),
        *(call(1, arguments="{"), call(1, arguments="}"), end),
    ) == [
        *(thought("So yes"), chat(content="AB")),
        *(call(0, name="f"), call(0, arguments='{"text":"a"}'), call(1, arguments="{}"), end),
    ]


@given(st.lists(st.text('"\\\n:[]acontex\u2028é'), min_size=1))
def test_any_texts_join_exactly(texts):
    assert merge(*(chat(content=text) for text in texts)) == [chat(content="".join(texts))]
    assert merge(*map(block, texts)) == [block("".join(texts))]


@pytest.mark.parametrize(
    "events",
    [
        [chat(0, content="a"), chat(1, content="b")],
        2 * [chat(content="a", choice={"token_ids": [5]})],
        2 * [chat(content="a", choice={"logprobs": {"content": [{"logprob": 0}]}})],
        2 * [{"type": "ping"}],
        [{"text": "a", "sequence_number": 1}, {"text": "b", "sequence_number": 2}],
    ],
)
def test_events_that_hold_more_than_text_are_kept(events):
    assert merge(*events) == events
