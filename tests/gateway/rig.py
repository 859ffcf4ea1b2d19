"""A gateway process, the real clients that call it, and the faults that they must not notice."""

import threading
from contextlib import contextmanager

import anthropic
import openai

from tests.support.process import Process
from tests.support.queue import Fault

COMMAND = ("-m", "podllm")
LOST_REPLY = Fault(accepted=True, reset=True)


def with_keep_alive(seconds):
    program = "from podllm import cli; from podllm.gateway import relay; "
    return "-c", f"{program}relay.KEEP_ALIVE_SECONDS = {seconds}; cli.main()"


@contextmanager
def open_gateway(runpod, *arguments, command=COMMAND, **variables):
    variables = runpod.environment | variables
    with Process(*command, "gateway", *arguments, "--port", 0, **variables) as gateway:
        gateway.url = gateway.wait_for(r"Listening on (http://\S+)")[1]
        options = {"api_key": variables.get("PODLLM_API_KEY", "any"), "max_retries": 0}
        with (
            openai.OpenAI(base_url=f"{gateway.url}/v1", **options) as gateway.openai,
            anthropic.Anthropic(base_url=gateway.url, **options) as gateway.anthropic,
        ):
            yield gateway
    assert "Traceback" not in gateway.log, gateway.log


def ask_openai(gateway, model, prompt, tokens, *, stream):
    messages = [{"role": "user", "content": prompt}]
    answer = gateway.openai.chat.completions.create(
        model=model, messages=messages, max_tokens=tokens, temperature=0, stream=stream
    )
    if not stream:
        return answer.choices[0].message.content
    choices = [chunk.choices[0] for chunk in answer]
    assert choices[-1].finish_reason
    return "".join(choice.delta.content or "" for choice in choices)


def ask_anthropic(gateway, model, prompt, tokens, *, stream):
    request = {"model": model, "messages": [{"role": "user", "content": prompt}]}
    request |= {"max_tokens": tokens, "extra_body": {"temperature": 0}}
    if not stream:
        return gateway.anthropic.messages.create(**request).content[0].text
    with gateway.anthropic.messages.stream(**request) as events:
        text = "".join(events.text_stream)
        assert events.get_final_message().stop_reason
    return text


@contextmanager
def cold(endpoint):
    """No worker gets a job until the block ends."""
    warm, queue = threading.Event(), endpoint.queue
    queue.fault = lambda request: Fault(until=warm) if request.kind == "take" else None
    queue.wait_until(lambda: not queue.open_polls)
    try:
        yield
    finally:
        warm.set()


def repeat_chunks(endpoint):
    """The queue stores a chunk and its reply is lost, so the worker sends it again."""
    endpoint.queue.inject("stream", LOST_REPLY, None, LOST_REPLY)


def lose_chunks(endpoint):
    """Chunks are handed out once, here in replies that never arrive."""
    endpoint.inject("stream", None, LOST_REPLY, LOST_REPLY)


def cut_stream(endpoint):
    endpoint.cuts_streams_after = 2
