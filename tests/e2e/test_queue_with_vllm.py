"""`python handler.py` on a queue, with real vLLM and a real model."""

import pytest

from tests.support.jobs import FRANCE, events, texts
from tests.support.models import SMOL
from tests.support.process import READY, ROOT, Process
from tests.support.queue import Queue
from tests.support.survivors import survivors

pytestmark = pytest.mark.engine

GREEDY = {"max_tokens": 24, "temperature": 0}
SECRETS = {
    "MY_SERVICE_API_KEY": "zq-service-key",
    "VLLM_EXTRA_ARGS": """--additional-config '{"upload_token": "zq-upload-token"}'""",
    # The engine's own process logs this setting, and so is made to repeat both secrets.
    "SERVED_MODEL_NAME": "zq-service-key/zq-upload-token",
}


@pytest.fixture(scope="module")
def queue():
    with Queue() as queue:
        yield queue


@pytest.fixture(scope="module")
def worker(queue):
    model = {"MODEL_NAME": SMOL, "DTYPE": "float32", "MAX_MODEL_LEN": 512, "LOG_LEVEL": "DEBUG"}
    with Process(ROOT / "handler.py", **model, **SECRETS, **queue.environment) as worker:
        worker.wait_for(READY)
        yield worker


@pytest.mark.parametrize(
    ("route", "question"),
    [
        ("/v1/completions", {"prompt": "The capital of France is"}),
        ("/v1/chat/completions", {"messages": FRANCE}),
    ],
)
def test_native_openai_and_streamed_texts_are_equal(queue, worker, route, question):
    def text_of(choice):
        said = choice.get("message") or choice.get("delta") or {}
        return choice.get("text") or said.get("content") or ""

    jobs = queue.submit_all(
        job_input
        for stream in (False, True)
        for job_input in (
            {**question, "sampling_params": GREEDY, "stream": stream},
            {"openai_route": route, "openai_input": {**question, **GREEDY, "stream": stream}},
        )
    )
    native, openai, native_stream, openai_stream = (job.wait() for job in jobs)

    text = native.output[0]["choices"][0]["text"]
    assert "Paris" in text
    assert text_of(openai.output[0]["choices"][0]) == text
    assert texts(native_stream.chunks) == [text]
    assert "".join(text_of(event["choices"][0]) for event in events(openai_stream.chunks)) == text
    assert openai_stream.chunks[-1].endswith("data: [DONE]\n\n")
    for job in (native, native_stream, openai_stream):
        assert job.chunks == job.output
    for job in jobs:
        tokens = "input_tokens={input} output_tokens={output}".format(**native.output[0]["usage"])
        worker.wait_for(f"job={job.id} outcome=completed {tokens} ", timeout=60)


def test_a_bad_job_fails_alone(queue, worker):
    bad, good = queue.submit_all({"prompt": "Hello", "max_tokens": length} for length in (10.5, 2))
    assert bad.wait().error["param"] == "max_tokens"
    assert good.wait().output[0]["usage"]["output"] == 2


def test_the_debug_log_shows_no_secret_and_no_prompt(queue, worker):
    job = queue.submit({"prompt": "A private matter", "max_tokens": 2})
    worker.wait_for(f"job={job.id}")
    assert "served_model_name=[hidden]/[hidden]" in worker.log
    assert "zq-" not in worker.log
    assert queue.environment["RUNPOD_AI_API_KEY"] not in worker.log
    assert "private matter" not in worker.log


def test_sigkill_ends_the_engine_too(queue, worker):
    """Last in this file, as it ends the shared worker."""
    job = queue.submit({"prompt": "Once", "stream": True, "max_tokens": 500, "ignore_eos": True})
    queue.wait_until(lambda: job.chunk_uploads)
    processes = worker.descendants()
    assert worker.engine() in processes
    worker.popen.kill()
    assert not survivors(processes)
