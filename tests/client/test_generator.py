"""One suite for the local and the connected Generator, each on the fake engine and on vLLM."""

import asyncio
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from podllm import Generator, InvalidRequest, ServerError
from tests.client.watching import LocalChild

SHORT = {"max_tokens": 4, "temperature": 0, "ignore_eos": True}
LONG = {"max_tokens": 2000, "ignore_eos": True}
HELLO = [{"role": "user", "content": "Hello"}]
TOO_LONG = "word " * 3000


def first_text(samples):
    return samples[0][0].text


def test_each_prompt_gets_its_samples_in_order(llm):
    samples = llm.generate(["One,", "Two,"], n=2, max_tokens=3, ignore_eos=True)
    places = [[(sample.prompt_index, sample.index) for sample in row] for row in samples]
    assert places == [[(0, 0), (0, 1)], [(1, 2), (1, 3)]]
    for sample in (*samples[0], *samples[1]):
        assert (len(sample.token_ids), sample.finish_reason) == (3, "length")
        assert (sample.logprobs, sample.error) == (None, None)


def test_a_list_of_several_jobs_keeps_its_order(llm):
    prompts = [[100] * (1 + number % 3) for number in range(70)]
    samples = llm.generate(prompts, max_tokens=1, prompt_logprobs=2)
    assert [len(top or ()) for top in samples[2][0].prompt_top_logprobs] == [0, 2, 2]
    assert [len(sample.prompt_token_ids) for (sample,) in samples] == list(map(len, prompts))
    assert [sample.prompt_index for (sample,) in samples] == list(range(70))


def test_prompts_come_in_any_usual_form(llm):
    text, ids = first_text(llm.generate("One,", **SHORT)), first_text(llm.generate([5, 6], **SHORT))
    assert text
    assert first_text(llm.generate(iter(["One,"]), **SHORT)) == text
    assert first_text(llm.generate(np.array([[5, 6]]), **SHORT)) == ids
    assert [row[0].text for row in llm.generate(("One,", (5, 6)), **SHORT)] == [text, ids]
    assert llm.generate([]) == []


def test_chat_takes_one_conversation_or_several(llm):
    text = first_text(llm.chat(HELLO, **SHORT))
    assert [sample.text for (sample,) in llm.chat([HELLO, HELLO], **SHORT)] == [text, text]
    assert first_text(llm.generate("Hello", apply_chat_template=True, **SHORT)) == text


def test_sampling_options_go_by_all_their_names(llm):
    options = {"max_new_tokens": "2", "do_sample": False, "sampling_params": {"sample_num": 3}}
    (samples,) = llm.generate("One,", **options)
    assert [len(sample.token_ids) for sample in samples] == [2, 2, 2]


def test_logprobs_come_when_asked_for(llm):
    ((sample,),) = llm.generate("One,", logprobs=2, **SHORT)
    assert len(sample.logprobs) == 4
    assert all(logprob <= 0 for logprob in sample.logprobs)
    assert [len(likeliest) for likeliest in sample.top_logprobs] == [2] * 4


def test_a_stream_adds_up_to_the_whole_answer(llm):
    pieces = list(llm.stream("slow One,", max_batch_size=1, **SHORT))
    assert len(pieces) > 1
    assert "".join(pieces) == first_text(llm.generate("slow One,", **SHORT))
    assert "".join(llm.stream(HELLO, **SHORT)) == first_text(llm.chat(HELLO, **SHORT))


async def test_the_async_forms_and_the_blocking_ones_agree_inside_a_running_loop(llm):
    text = first_text(llm.generate("One,", **SHORT))
    assert first_text(await llm.async_generate("One,", **SHORT)) == text
    assert "".join([piece async for piece in llm.async_stream("One,", **SHORT)]) == text
    assert await llm.async_chat(HELLO, **SHORT) == llm.chat(HELLO, **SHORT)


def test_threads_each_get_their_own_answer_and_are_all_counted(llm):
    def ask(length):
        return len(llm.generate([5, 6, 7], max_tokens=length, ignore_eos=True)[0][0].token_ids)

    before = llm.stats
    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(ask, range(1, 7))) == [1, 2, 3, 4, 5, 6]
    assert llm.stats.calls - before.calls == 6
    assert llm.stats.input_tokens - before.input_tokens == 18
    assert llm.stats.output_tokens - before.output_tokens == 21
    assert llm.stats.seconds > before.seconds


def test_lists_and_streams_are_counted_too(llm):
    before = llm.stats
    llm.generate([[5], [5, 6]], n=2, max_tokens=3, ignore_eos=True)
    list(llm.stream([5, 6], **SHORT))
    assert llm.stats.calls - before.calls == 2
    assert llm.stats.input_tokens - before.input_tokens == 3 + 2
    assert llm.stats.output_tokens - before.output_tokens == 12 + 4


async def test_concurrent_calls_share_a_batch_and_cancelling_them_ends_their_jobs(llm):
    calls = asyncio.gather(*(llm.async_generate(f"slow {number}", **LONG) for number in range(5)))
    await asyncio.to_thread(llm.watcher.wait_until_running, 5)
    calls.cancel()
    with pytest.raises(asyncio.CancelledError):
        await calls
    llm.watcher.wait_until_running(0)
    assert llm.watcher.open_jobs() == 0


async def test_a_local_engine_fills_the_whole_of_vllms_offline_batch(llm, request):
    if request.node.callspec.id != "local-vllm":
        pytest.skip("Only a real local engine batches offline.")
    call = asyncio.create_task(llm.async_generate([[1]] * 300, max_tokens=500, ignore_eos=True))
    await asyncio.to_thread(llm.watcher.wait_until_running, 256)
    call.cancel()
    await asyncio.wait([call])


def test_ctrl_c_cancels_the_calls_jobs(llm):
    def interrupt():
        llm.watcher.wait_until_running(2)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        threading.Thread(target=interrupt, daemon=True).start()
        with pytest.raises(KeyboardInterrupt):
            llm.generate(["slow one", "slow two"], **LONG)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert llm.watcher.open_jobs() == 0
    assert llm.generate("One,", **SHORT)[0][0].finish_reason == "length"


def test_a_dropped_stream_cancels_its_job(llm):
    for _ in llm.stream("slow", **LONG):
        assert llm.watcher.open_jobs() == 1
        break
    assert llm.watcher.open_jobs() == 0


async def test_a_closed_async_stream_cancels_its_job(llm):
    pieces = llm.async_stream("slow", **LONG)
    await anext(pieces)
    assert llm.watcher.open_jobs() == 1
    await pieces.aclose()
    assert llm.watcher.open_jobs() == 0


def test_a_prompt_that_fails_raises_with_its_position(llm):
    with pytest.raises(InvalidRequest, match=r"2,?048") as raised:
        llm.generate(["One,", TOO_LONG], **SHORT)
    assert raised.value.param == "prompt"
    assert "position 1" in raised.value.__notes__[0]
    with pytest.raises(InvalidRequest, match=r"2,?048"):
        list(llm.stream(TOO_LONG, **SHORT))


def test_with_on_error_return_the_other_prompts_are_answered(llm):
    prompts = ["One,", TOO_LONG, [5], [10**9], None]
    samples = llm.generate(prompts, n=2, on_error="return", **SHORT)
    good, bad = [("length", type(None))] * 2, [("error", InvalidRequest)] * 2
    outcomes = [[(one.finish_reason, type(one.error)) for one in row] for row in samples]
    assert outcomes == [good, bad, good, bad, bad]


def test_a_refusal_by_the_endpoint_names_its_parameter(llm):
    with pytest.raises(InvalidRequest) as raised:
        llm.generate(["One,", "Two,"], model="no-such-adapter", **SHORT)
    assert raised.value.param == "model"


def test_each_prompt_may_have_its_own_parameters(llm):
    each = [{"max_tokens": 1, "n": 2}, {"max_tokens": 3}]
    samples = llm.generate(["One,", "Two,"], each, ignore_eos=True)
    sizes = [[(one.index, len(one.token_ids)) for one in row] for row in samples]
    assert sizes == [[(0, 1), (1, 1)], [(2, 3)]]


def test_a_schema_gives_a_parsed_answer(llm):
    fields = {"words": {"enum": [3]}, "last": {"enum": ["json"]}}
    schema = {"properties": fields, "required": [*fields], "additionalProperties": False}
    options = {"system": "Reply in", "max_tokens": 60, "temperature": 0}
    ((sample,),) = llm.generate("json", schema={"type": "object", **schema}, **options)
    assert sample.parsed == {"words": 3, "last": "json"}


@pytest.mark.parametrize("method", ["generate", "stream"])
def test_a_timeout_cancels_the_calls_jobs(llm, method):
    with pytest.raises(TimeoutError, match="outlasted its timeout") as raised:
        list(getattr(llm, method)("slow", timeout=0.3, **LONG))
    assert isinstance(raised.value, ServerError)
    assert llm.watcher.open_jobs() == 0


@pytest.mark.engine
def test_tokenize_gives_what_the_model_sees(smol_server):
    with Generator.connect(smol_server.url) as llm:
        for prompt, answer in (("One, twö", llm.generate), (HELLO, llm.chat)):
            ((sample,),) = answer(prompt, max_tokens=1, prompt_logprobs=0)
            assert llm.tokenize(prompt) == sample.prompt_token_ids
        assert llm.detokenize(llm.tokenize(["One, twö", "b"])) == ["One, twö", "b"]


def test_a_local_generators_wrap_sees_its_jobs(llm):
    text = llm.generate("SHOUT and", max_tokens=3, temperature=0)[0][0].text
    assert (text.endswith("!") and text == text.upper()) == isinstance(llm.watcher, LocalChild)
