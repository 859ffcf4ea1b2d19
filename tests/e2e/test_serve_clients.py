"""The clients that people already use, unmodified, against `podllm serve` on real vLLM."""

import asyncio

import anthropic
import httpx
import openai
import pytest
import runpod
from prometheus_client.parser import text_string_to_metric_families
from runpod.http_client import AsyncClientSession

from tests.endpoint.callers import text_of
from tests.support.models import SMOL

# The openai package marks /v1/completions as deprecated.
pytestmark = [pytest.mark.engine, pytest.mark.filterwarnings("ignore:deprecated")]

FRANCE = {"prompt": "The capital of France is", "max_tokens": 4, "temperature": 0}
ENDLESS = {"prompt": "Count:", "max_tokens": 2000, "ignore_eos": True}
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture
def endpoint(smol_server, monkeypatch):
    monkeypatch.setattr(runpod, "endpoint_url_base", f"{smol_server.url}/v2")
    monkeypatch.setattr(runpod, "api_key", "any")
    return runpod.Endpoint("local")


@pytest.fixture
def openai_client(smol_server):
    url = f"{smol_server.url}/v2/local/openai/v1"
    with openai.OpenAI(base_url=url, api_key="any", max_retries=0) as client:
        yield client


@pytest.fixture
def anthropic_client(smol_server):
    url = f"{smol_server.url}/openai"
    with anthropic.Anthropic(base_url=url, api_key="any", max_retries=0) as client:
        yield client


def measure(server, name, **labels):
    text = httpx.get(f"{server.url}/metrics", timeout=60).text
    samples = [one for family in text_string_to_metric_families(text) for one in family.samples]
    (value,) = [s.value for s in samples if s.name == name and labels.items() <= s.labels.items()]
    return value


def test_runpods_client_runs_and_streams(endpoint):
    whole = text_of(endpoint.run_sync(FRANCE))
    assert whole.startswith(" Paris")
    assert text_of(endpoint.run(FRANCE).output(timeout=120)) == whole

    job = endpoint.run({**FRANCE, "stream": True})
    chunks = list(job.stream())
    assert len(chunks) > 1
    assert text_of(chunks) == whole
    assert job.status() == "COMPLETED"
    assert endpoint.health()["jobs"]["completed"] >= 3
    assert endpoint.purge_queue() == {"removed": 0, "status": "completed"}


def test_runpods_client_cancels_the_generation(endpoint, smol_server):
    job = endpoint.run({**ENDLESS, "stream": True})
    next(job.stream())
    assert job.cancel()["status"] == job.status() == "CANCELLED"
    assert text_of(endpoint.run_sync(FRANCE)).startswith(" Paris")
    assert measure(smol_server, "vllm:num_requests_running") == 0


@pytest.mark.usefixtures("endpoint")
async def test_runpods_asyncio_client_runs_streams_and_cancels():
    async def streamed(job):
        return [chunk async for chunk in job.stream()]

    async with AsyncClientSession() as session:
        endpoint = runpod.AsyncioEndpoint("local", session)
        endless = await endpoint.run(ENDLESS)
        assert (await endless.cancel())["status"] == await endless.status() == "CANCELLED"

        jobs = [await endpoint.run({**FRANCE, "stream": stream}) for stream in (False, True)]
        whole, chunks = await asyncio.gather(jobs[0].output(timeout=120), streamed(jobs[1]))
        assert text_of(whole).startswith(" Paris")
        assert text_of(chunks) == text_of(whole)
        assert (await endpoint.health())["jobs"]["inQueue"] == 0


def test_openais_client_lists_completes_and_chats(openai_client):
    assert [model.id for model in openai_client.models.list()] == [SMOL]
    completion = openai_client.completions.create(model=SMOL, **FRANCE)
    assert completion.choices[0].text.startswith(" Paris")

    chat = {"model": SMOL, "messages": QUESTION, "max_tokens": 10, "temperature": 0}
    whole = openai_client.chat.completions.create(**chat).choices[0].message.content
    events = openai_client.chat.completions.create(**chat, stream=True)
    assert "".join(event.choices[0].delta.content or "" for event in events) == whole
    assert "Paris" in whole


def test_openais_client_streams_a_response(openai_client):
    request = {"model": SMOL, "input": QUESTION, "max_output_tokens": 16, "temperature": 0}
    events = list(openai_client.responses.create(**request, stream=True))
    assert "Paris" in "".join(e.delta for e in events if e.type == "response.output_text.delta")


@pytest.mark.parametrize("stream", [False, True])
def test_openais_client_gets_real_statuses(openai_client, stream):
    create = openai_client.chat.completions.create
    with pytest.raises(openai.NotFoundError, match="no-such-model"):
        create(model="no-such-model", messages=QUESTION, stream=stream)
    with pytest.raises(openai.BadRequestError, match="max_tokens"):
        create(model=SMOL, messages=QUESTION, max_tokens=10.5, stream=stream)


def test_an_openai_client_that_disconnects_stops_the_generation(openai_client, smol_server):
    cancelled = measure(smol_server, "podllm_jobs_total", outcome="cancelled")
    request = {"prompt": "Count:", "max_tokens": 2000, "extra_body": {"ignore_eos": True}}
    with openai_client.completions.create(model=SMOL, stream=True, **request) as events:
        next(events)
    openai_client.completions.create(model=SMOL, **FRANCE)
    assert measure(smol_server, "podllm_jobs_total", outcome="cancelled") == cancelled + 1
    assert measure(smol_server, "vllm:num_requests_running") == 0


def test_anthropics_client_chats_streams_and_gets_real_statuses(anthropic_client):
    request = {"messages": QUESTION, "max_tokens": 10, "extra_body": {"temperature": 0}}
    whole = anthropic_client.messages.create(model=SMOL, **request).content[0].text
    assert "Paris" in whole
    with anthropic_client.messages.stream(model=SMOL, **request) as stream:
        assert "".join(stream.text_stream) == whole
    with pytest.raises(anthropic.NotFoundError, match="no-such-model"):
        anthropic_client.messages.create(model="no-such-model", stream=True, **request)


def test_routes_outside_v1_answer_at_their_own_paths(smol_server):
    with httpx.Client(base_url=smol_server.url, timeout=60) as http:
        tokens = http.post("/tokenize", json={"prompt": "Hello there"}).json()["tokens"]
        assert http.post("/detokenize", json={"tokens": tokens}).json()["prompt"] == "Hello there"
        assert "version" in http.get("/version").json()
        assert http.get("/openai/health").status_code == 200
        assert http.post("/v1/load_lora_adapter", json={}).status_code == 404
