"""The real clients, through `podllm gateway`, to workers on the stand-in platform."""

import json
import re
import signal
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import anthropic
import openai
import pytest

from tests.gateway import fake_worker
from tests.gateway.rig import (
    COMMAND,
    LOST_REPLY,
    ask_anthropic,
    ask_openai,
    cold,
    cut_stream,
    lose_chunks,
    open_gateway,
    repeat_chunks,
    with_keep_alive,
)
from tests.support.fake_engine import counted
from tests.support.jobs import call
from tests.support.process import Process
from tests.support.queue import Fault
from tests.support.runpod_api import RunPod

each_client = pytest.mark.parametrize("ask", [ask_openai, ask_anthropic])
streamed_or_not = pytest.mark.parametrize("stream", [False, True])
STATUS_ERRORS = (openai.APIStatusError, anthropic.APIStatusError)
BALANCED = {"type": "LOAD_BALANCER", "scaling": {"type": "REQUEST_COUNT", "requestCount": 4}}


@pytest.fixture(scope="module")
def runpod():
    with RunPod(fake_worker.COMMAND) as runpod:
        runpod.chat = runpod.add("chat", env={"MODEL_NAME": "org/chat"})
        runpod.search = runpod.add("search", env={"MODEL_NAME": "org/search", "FAKE_POOLING": "1"})
        yield runpod


@pytest.fixture
def chat(runpod):
    """The chat endpoint, with no record of earlier tests."""
    runpod.chat.queue.jobs.clear()
    runpod.chat.calls.clear()
    runpod.chat.cuts_streams_after = None
    return runpod.chat


@pytest.fixture(scope="module")
def gateway(runpod):
    command = with_keep_alive(120)  # So that a slow machine still gives each refusal its status.
    with open_gateway(runpod, "chat", runpod.search.config["id"], command=command) as gateway:
        yield gateway


@pytest.fixture(scope="module")
def restless_gateway(runpod):
    with open_gateway(runpod, "chat", command=with_keep_alive(0.05)) as gateway:
        yield gateway


def only_job(endpoint):
    (job,) = endpoint.queue.jobs.values()
    return job


def complete(client, model, prompt, **options):
    messages = [{"role": "user", "content": prompt}]
    return client.chat.completions.create(model=model, messages=messages, **options)


def open_stream(gateway, prompt, **fields):
    body = {"model": "org/chat", "prompt": prompt, "max_tokens": 4, "stream": True, **fields}
    request = urllib.request.Request(f"{gateway.url}/v1/completions", json.dumps(body).encode())
    return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)


@each_client
@pytest.mark.parametrize("fault", [repeat_chunks, lose_chunks, cut_stream])
def test_a_stream_equals_the_unstreamed_answer_whatever_the_queue_does(gateway, chat, ask, fault):
    fault(chat)
    streamed = ask(gateway, "org/chat", "slow", 30, stream=True)
    job = only_job(chat).wait()
    assert streamed == ask(gateway, "org/chat", "hi", 30, stream=False) == counted(30)
    assert job.status == "COMPLETED"
    assert len(job.chunks) - len(job.output) == (2 if fault is repeat_chunks else 0)
    assert "cancel" not in chat.calls


@each_client
def test_without_the_gateway_a_lost_reply_is_raised_and_no_text_repeats(runpod, chat, ask):
    url = f"{runpod.environment['RUNPOD_ENDPOINT_BASE_URL']}/{chat.config['id']}/openai"
    key = runpod.environment["RUNPOD_API_KEY"]
    direct = SimpleNamespace(
        openai=openai.OpenAI(base_url=f"{url}/v1", api_key=key),
        anthropic=anthropic.Anthropic(base_url=url, auth_token=key),
    )
    chat.queue.inject("stream", LOST_REPLY)
    raised = pytest.raises((openai.APIError, anthropic.APIError), match="could repeat text")
    with direct.openai, direct.anthropic, raised:
        ask(direct, "fake", "slow", 30, stream=True)
    assert len(only_job(chat).wait().chunks) == 2


def test_a_stream_is_live_after_a_repeat_and_a_disconnect_cancels_its_job(gateway, chat):
    repeat_chunks(chat)
    with open_stream(gateway, "slow", max_tokens=2000) as response:
        text = ""
        while " 20" not in text:
            if line := response.readline().strip():
                text += json.loads(line.removeprefix(b"data: "))["choices"][0]["text"]
    assert counted(2000).startswith(text)
    assert only_job(chat).wait().status == "CANCELLED"
    gateway.wait_for(f"job={only_job(chat).id} outcome=stopped route=/v1/completions endpoint=chat")


@each_client
def test_a_cold_start_is_outlasted_with_one_job(restless_gateway, chat, ask):
    with ThreadPoolExecutor() as pool, cold(chat):
        answer = pool.submit(ask, restless_gateway, "org/chat", "hi", 5, stream=True)
        chat.queue.wait_until(lambda: chat.calls.count("stream") >= 3)
        assert only_job(chat).status == "IN_QUEUE"
    assert answer.result() == counted(5)
    assert chat.calls.count("run") == 1


def test_a_waiting_stream_gets_keep_alives_and_a_late_refusal_as_its_last_event(
    restless_gateway, chat
):
    with cold(chat):
        response = open_stream(restless_gateway, "greedy")
        assert [response.readline() for _ in range(4)] == [b": keep-alive\n", b"\n"] * 2
    with response:
        error = json.loads(response.read().rpartition(b"data: ")[2])["error"]
    assert (error["code"], error["retry_after"]) == (429, 7)


def test_a_caller_who_gives_up_on_a_cold_endpoint_leaves_no_job(gateway, chat):
    with cold(chat):
        with pytest.raises(openai.APITimeoutError):
            complete(gateway.openai, "org/chat", "hi", timeout=2)
        assert only_job(chat).wait().status == "CANCELLED"


@each_client
@streamed_or_not
def test_a_refusal_has_its_true_status(gateway, chat, ask, stream):
    with pytest.raises(STATUS_ERRORS, match="used its share") as refused:
        ask(gateway, "org/chat", "greedy", 4, stream=stream)
    assert (refused.value.status_code, refused.value.response.headers["Retry-After"]) == (429, "7")
    assert chat.calls.count("run") == 1
    line = r"route=/v1/\S+ model=org/chat error=rate_limit_error param=- status=429 reason='This"
    chat.workers[0].process.wait_for(f"job={only_job(chat).id} outcome=failed .* {line}")


@pytest.mark.parametrize(("prompt", "n", "status"), [("hi", 0, 400), ("fail", 1, 500)])
def test_a_mistake_is_told_from_a_fault(gateway, chat, prompt, n, status):
    with pytest.raises(openai.APIStatusError) as failed:
        complete(gateway.openai, "org/chat", prompt, n=n)
    assert failed.value.status_code == status
    assert chat.calls.count("run") == 1


@each_client
def test_a_failure_in_mid_stream_is_raised(gateway, chat, ask):
    with pytest.raises((openai.APIError, anthropic.APIError), match="failed on this job"):
        ask(gateway, "org/chat", "fail", 4, stream=True)


def test_a_submission_is_repeated_only_where_it_made_no_job(gateway, chat):
    chat.inject("run", Fault(429), LOST_REPLY)
    with pytest.raises(openai.APIStatusError, match="was not repeated") as failed:
        ask_openai(gateway, "org/chat", "hi", 4, stream=False)
    assert failed.value.status_code == 502
    assert only_job(chat).wait().status == "COMPLETED"


def test_calls_go_to_the_endpoint_that_their_model_names(runpod, gateway, chat):
    (embedded,) = gateway.openai.embeddings.create(model="org/search", input="a b").data
    ranking = {"model": "org/search", "query": "b", "documents": ["a", "b"]}
    assert embedded.embedding == [2, 3]
    assert call(gateway, "/v1/rerank", ranking)["results"][0]["index"] == 1
    assert (len(runpod.search.queue.jobs), len(chat.queue.jobs)) == (2, 0)
    assert complete(gateway.openai, "chat", "hi").model == "fake"
    assert "model" not in only_job(chat).input["openai_input"]


@pytest.mark.parametrize(("model", "status"), [("org/other", 404), (None, 400), (["a"], 400)])
def test_a_call_that_names_no_served_model_is_refused(gateway, chat, model, status):
    with pytest.raises(openai.APIStatusError, match="org/chat, org/search") as refused:
        complete(gateway.openai, model, "hi")
    assert (refused.value.status_code, refused.value.param, chat.calls) == (status, "model", [])


def test_listing_the_models_wakes_no_worker(runpod, gateway, chat):
    searches = len(runpod.search.calls)
    listed = [(model.id, model.owned_by) for model in gateway.openai.models.list()]
    assert listed == [("org/chat", "chat"), ("org/search", "search")]
    assert [model.id for model in gateway.anthropic.models.list()] == ["org/chat", "org/search"]
    assert gateway.openai.models.retrieve("org/search").owned_by == "search"
    assert (chat.calls, len(runpod.search.calls)) == ([], searches)


def test_a_urls_models_are_asked_for_once_though_another_endpoint_is_down(runpod, fake_server):
    down = runpod.add("down")
    down.inject("run", Fault(403))
    with open_gateway(runpod, "down", fake_server.url) as gateway:
        for _ in range(2):
            assert ask_openai(gateway, "fake", "hi", 3, stream=True) == counted(3)
    assert down.calls == ["run"]


def test_a_load_balancer_is_woken_and_passes_a_rate_limit_on(runpod):
    balanced = runpod.add("balanced", env={"LOAD_BALANCER": "true"}, **BALANCED)
    balanced.load_balancer_hold = 0.1
    with open_gateway(runpod, "balanced", command=with_keep_alive(120)) as gateway:
        assert ask_anthropic(gateway, "fake", "hi", 5, stream=True) == counted(5)
        assert balanced.calls.count("ping") > balanced.calls.count("run") == 1
        key = runpod.environment["RUNPOD_API_KEY"]
        url = f"{balanced.config['requestUrls']['base']}/v1"
        with openai.OpenAI(base_url=url, api_key=key, max_retries=0) as direct:
            for client in gateway.openai, direct:
                with pytest.raises(openai.RateLimitError) as refused:
                    complete(client, "fake", "greedy", stream=True)
                assert refused.value.response.headers["Retry-After"] == "7"


def test_a_plain_client_on_runpods_own_route_sees_no_numbers(runpod, chat):
    body = json.dumps({"prompt": "hi", "max_tokens": 9, "stream": True}).encode()
    url = chat.config["requestUrls"]["run"].replace("/run", "/openai/v1/completions")
    key = {"Authorization": runpod.environment["RUNPOD_API_KEY"]}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(urllib.request.Request(url, body, key)) as response:
        assert re.fullmatch(r"(data: .*\n\n)+", response.read().decode())


def test_a_web_page_is_refused_and_an_unknown_route_named(gateway):
    with pytest.raises(openai.PermissionDeniedError):
        gateway.openai.models.list(extra_headers={"Origin": "https://example.test"})
    with pytest.raises(urllib.error.HTTPError) as refused:
        call(gateway, "/run", {"input": {}})
    with refused.value as response:
        assert (response.status, b"not POST /run" in response.read()) == (404, True)


def test_an_open_address_needs_a_key(runpod):
    variables = runpod.environment | {"LOAD_BALANCER": "true"}  # Meant for `podllm deploy`.
    with Process(*COMMAND, "gateway", "chat", "--host", "0.0.0.0", **variables) as gateway:
        assert gateway.wait() == 2
    assert "Set PODLLM_API_KEY" in gateway.log


def test_a_key_is_checked_and_a_stop_ends_open_calls_and_their_jobs(runpod, chat):
    with open_gateway(runpod, "chat", PODLLM_API_KEY="the-gateways-key") as gateway:
        with pytest.raises(openai.AuthenticationError):
            gateway.openai.with_options(api_key="wrong").models.list()
        chunks = complete(gateway.openai, "org/chat", "stall", stream=True)
        next(chunks)
        gateway.popen.send_signal(signal.SIGTERM)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(chunks)
        assert gateway.wait() == 0
    assert only_job(chat).status == "CANCELLED"
