"""What a wrap sees of a job. tests/engine/test_wrap_and_tracing.py has vLLM's real chunks."""

import copy
import json
from contextlib import aclosing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from podllm import InvalidRequest, JobView, ServerError
from podllm.jobs.caller import HEADERS_FIELD
from podllm.jobs.wrap.chunks import SentTexts
from tests.support.jobs import FRANCE
from tests.support.manual import code_blocks
from tests.support.shapes import CHAT, COMPLETIONS, MESSAGES, NAMES, RESPONSES, shapes
from tests.support.wraps import guard

IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}


def view(job_input):
    return JobView({"id": "job", "input": copy.deepcopy(job_input)})


def said(job):
    return [(part.role, part.text) for prompt in job.prompts for part in prompt.texts]


@pytest.mark.parametrize("name", NAMES)
def test_a_prompt_is_read_and_changed_in_the_job_itself(name):
    job = view(shapes("old")[name])
    assert said(job) == [("user", "old")]
    job.prompts[0].texts[0].text = "new"
    assert said(view(job["input"])) == [("user", "new")]
    assert "old" not in json.dumps(job)


@pytest.mark.parametrize("name", [name for name in NAMES if not name.startswith("plain")])
def test_a_conversation_takes_turns_and_keeps_one_system_prompt(name):
    job = view(shapes("Hi")[name])
    (prompt,) = job.prompts
    assert (prompt.kind, prompt.has_system) == ("chat", False)
    prompt.messages.append({"role": "assistant", "content": "Yes?"})
    prompt.add_system("B")
    prompt.add_system("A")
    assert prompt.has_system
    assert said(job) == [("system", "A\n\nB"), ("user", "Hi"), ("assistant", "Yes?")]


@pytest.mark.parametrize(
    ("route", "body", "expected"),
    [
        (
            CHAT,
            {
                "messages": [
                    {"role": "developer", "content": [{"type": "text", "text": "a"}]},
                    {"role": "user", "content": ["b", IMAGE, {"text": "c", "role": "system"}]},
                    {"role": "assistant", "content": None, "reasoning_content": "d"},
                    {"role": "tool", "content": "e"},
                ]
            },
            ["system", "user", "user", "reasoning", "tool"],
        ),
        (
            MESSAGES,
            {
                "system": [{"type": "text", "text": "a"}],
                "messages": [
                    {"role": "assistant", "content": [{"type": "thinking", "thinking": "b"}]},
                    {
                        "role": "user",
                        "content": [{"type": "tool_result", "content": [{"text": "c"}]}],
                    },
                ],
            },
            ["system", "reasoning", "tool"],
        ),
        (
            RESPONSES,
            {
                "instructions": "a",
                "input": [
                    {"type": "reasoning", "summary": [{"type": "summary_text", "text": "b"}]},
                    {"type": "function_call_output", "output": "c"},
                ],
            },
            ["system", "reasoning", "tool"],
        ),
    ],
)
def test_every_part_is_seen_with_its_role(route, body, expected):
    job = view({"route": route, "body": body})
    assert said(job) == list(zip(expected, "abcde", strict=False))
    job.prompts[0].add_system("First")
    assert "".join(text for role, text in said(job) if role == "system") == "First\n\na"


def test_the_texts_of_documents_are_seen():
    plain = {"type": "document", "title": "a", "source": {"type": "text", "data": "b"}}
    parts = {"type": "document", "source": {"type": "content", "content": [{"text": "c"}]}}
    found = {"type": "search_result", "source": "d", "content": [{"text": "e"}]}
    image = {"type": "image", "source": {"type": "base64", "data": "AAAA"}}
    result = {"type": "tool_result", "content": [plain, parts, found, image]}
    job = view({"route": MESSAGES, "body": {"messages": [{"role": "user", "content": [result]}]}})
    assert said(job) == [("tool", text) for text in "abcde"]


def test_many_prompts_are_told_apart_and_token_ids_take_no_system_prompt():
    first, ids, last = view({"prompt": ["a", [1, 2], "c"]}).prompts
    assert (first.kind, ids.kind, ids.texts, last.texts[0].index) == ("text", "tokens", [], 2)
    with pytest.raises(InvalidRequest, match="token ids"):
        ids.add_system("Be brief.")
    (embedded,) = view({"route": COMPLETIONS, "body": {"prompt_embeds": "AA"}}).prompts
    assert embedded.kind == "tokens"


@pytest.mark.parametrize("route", ["/v1/embeddings", "/tokenize"])
def test_a_text_that_is_not_continued_is_no_prompt(route):
    assert view({"route": route, "body": {"input": "a", "prompt": "a"}}).prompts == []


@pytest.mark.parametrize("more", [{}, {"apply_chat_template": True}])
async def test_a_system_prompt_does_not_hide_an_empty_prompt(make_worker, more):
    assert "empty" in (await make_worker(guard).refusal({"prompt": "", **more})).message


async def test_a_stray_slash_takes_no_job_past_a_wrap(make_worker):
    job = {"route": f"/{COMPLETIONS}/", "body": {"prompt": "password"}}
    assert "not allowed" in (await make_worker(guard).refusal(job)).message


async def test_too_many_prompts_are_refused_before_a_wrap_walks_them(make_worker):
    refusal = await make_worker(guard, max_sequences_per_job=2).refusal(
        {"prompt": ["password"] * 3}
    )
    assert "MAX_SEQUENCES_PER_JOB" in refusal.message


KEYS = "prompt messages role content text type system input instructions apply_chat_template"
KEYS += " choices delta message output reasoning route body"
ANY_JSON = st.recursive(
    st.sampled_from([None, True, 1, "", "a", "system", "text", CHAT, RESPONSES, MESSAGES]),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS.split()), inner)
    ),
    max_leaves=12,
)


@given(ANY_JSON, st.sampled_from([None, CHAT, COMPLETIONS, RESPONSES, MESSAGES]))
def test_a_malformed_job_is_left_to_be_refused(value, route):
    job = view({"route": route, "body": value} if route else value)
    for part in job.texts_in(copy.deepcopy(value)):
        part.text += "!"
    try:
        for prompt in job.prompts:
            prompt.add_system("Be brief.")
            assert all(isinstance(part.text, str) for part in prompt.texts)
    except InvalidRequest:
        pass


def test_the_copies_of_a_changed_text_follow_it():
    native = {
        "index": 3,
        "text": "<t>a</t>a",
        "tokens": ["<t>a</t>a"],
        "reasoning": "a",
        "content": "a",
    }
    message = {"reasoning": "a", "reasoning_content": "a", "content": None}
    parts = JobView().texts_in({"choices": [native, {"index": 4, "message": message}]})
    for part in parts:
        part.text = f"{part.role}{part.index}"
    assert [native["text"]] == native["tokens"] == ["<t>reasoning3</t>assistant3"]
    assert message == {
        "reasoning": "reasoning4",
        "reasoning_content": "reasoning4",
        "content": None,
    }


def test_a_whole_response_holds_what_was_sent_though_its_items_were_merged():
    sent = SentTexts()
    for item, kind, text in (0, "reasoning", "r"), (1, "output", "a"), (3, "output", "b"):
        sent.follow({"type": f"response.{kind}_text.delta", "output_index": item, "delta": text})
    output = [
        {"content": [{"type": f"{kind}_text", "text": "?"}]} for kind in ("reasoning", "output")
    ]
    sent.follow({"type": "response.completed", "response": {"output": output}})
    assert [item["content"][0]["text"] for item in output] == ["r", "ab"]


async def test_headers_are_beside_the_job_and_print_no_credential(make_worker):
    async def tell(job, call_next):
        yield json.dumps(job), job.request_id, job.headers["AUTHORIZATION"], str(job.headers)

    headers = {"authorization": "zq-1", "cookie": "zq-2", "x-api-key": "zq-3", "x-request-id": "r"}
    reply = make_worker(tell).service.reply({"id": "j", "input": {}, HEADERS_FIELD: headers})
    ((*seen, printed),) = [chunk async for chunk in reply.chunks]
    assert seen == ['{"id": "j", "input": {}}', "r", "zq-1"]
    assert "x-request-id" in printed
    assert "zq" not in printed


@pytest.mark.parametrize("ending", ["fail", "stall"])
async def test_usage_is_known_after_a_failure_and_a_cancel(make_worker, ending):
    usages = []

    async def meter(job, call_next):
        try:
            async for chunk in call_next(job):
                yield chunk
        finally:
            usages.append(job.usage)

    reply = make_worker(meter).reply({"prompt": f"then {ending}", "stream": True})
    async with aclosing(reply.chunks) as chunks:
        await anext(chunks)
        if ending == "fail":
            with pytest.raises(ServerError):
                await anext(chunks)
    assert usages == [reply.usage] == [{"input": 2, "output": 1}]


@pytest.mark.parametrize(
    ("job", "words"),
    [
        ({"messages": FRANCE}, 9),
        ({"prompt": ["a", "b"], "apply_chat_template": True}, 8),
        ({"openai_input": {"messages": FRANCE}}, 9),
        ({"messages": [{"role": "system", "content": "Mine."}, *FRANCE]}, 7),
        ({"prompt": "a"}, 1),
    ],
)
async def test_the_default_system_prompt_is_for_conversations_with_none(make_worker, job, words):
    worker = make_worker(default_system_prompt="Be very brief.", default_max_tokens=1)
    reply = worker.reply(copy.deepcopy(job))
    assert [chunk async for chunk in reply.chunks]
    assert reply.usage["input"] == words


async def test_the_manuals_wrap_runs(make_worker, capsys):
    program, _ = code_blocks("docs/guides/logic.md", "python")
    exec(program, names := {})
    await make_worker(names["guard"]).run({"messages": copy.deepcopy(FRANCE), "max_tokens": 1})
    assert capsys.readouterr().out == "job None {'input': 8, 'output': 1}\n"
