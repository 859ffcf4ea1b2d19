"""One start of `podllm serve --wrap`, with a JSON log, a default system prompt and tracing."""

import json
import queue
import re
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.error import HTTPError

import pytest
import requests

from podllm.errors import InvalidRequest, read_error
from tests.engine.test_cache_salt import LONG
from tests.support.jobs import call, events
from tests.support.models import SMOL, fast_dtype
from tests.support.servers import serve
from tests.support.shapes import CHAT, NAMES, answer_text, shapes

pytestmark = pytest.mark.engine

KEY, QUESTION = "zq-endpoint-key", "Who is it?"
DEFAULT, GUARDS = (
    '"Aye" is what you say, as a cook would, or else "Nay"',
    "You are a concise assistant.",
)
TEAM = {"X-Team": "blue"}
every_shape = pytest.mark.parametrize("name", NAMES)
both_ways = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def receiver():
    """An OTLP receiver, with the `spans` that it got."""
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                for span in (span for scope in resource.scope_spans for span in scope.spans):
                    receiver.spans.put(span)
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as receiver:
        receiver.spans = queue.Queue()
        threading.Thread(target=receiver.serve_forever, daemon=True).start()
        yield receiver
        receiver.shutdown()


@pytest.fixture(scope="module")
def server(receiver):
    with serve(
        flags=("--wrap", "tests.support.wraps:guard_if_asked"),
        MODEL_NAME=SMOL,
        DTYPE=fast_dtype(),
        MAX_MODEL_LEN=2048,
        VLLM_API_KEY=KEY,
        DEFAULT_SYSTEM_PROMPT=DEFAULT,
        LOG_FORMAT="json",
        OTLP_TRACES_ENDPOINT=f"http://127.0.0.1:{receiver.server_port}/v1/traces",
        OTEL_EXPORTER_OTLP_TRACES_PROTOCOL="http/protobuf",
        OTEL_BSP_SCHEDULE_DELAY=100,
        NO_PROXY="127.0.0.1",
    ) as process:
        yield process


def send(server, path, body=None, **headers):
    with requests.Session() as session:
        session.trust_env = False
        headers["Authorization"] = f"Bearer {KEY}"
        return session.request(
            "POST" if body else "GET", server.url + path, json=body, headers=headers
        )


def run(server, job_input, **headers):
    """The job's output, and its request's id."""
    response = send(server, "/runsync?wait=300000", {"input": job_input}, **headers)
    if error := response.json().get("error"):
        raise read_error(error)
    return response.json()["output"], response.headers["X-Request-Id"]


def logged(server, request_id, logger="podllm.worker.job_run"):
    pattern = rf'.*"request_id": "{re.escape(request_id)}", "logger": "{logger}".*\n'
    return json.loads(server.wait_for(pattern, timeout=60)[0])


def guards_usage(server, request_id):
    team, usage = logged(server, request_id, "podllm.guardrail")["message"].split(" used ")
    assert team == "blue"
    return json.loads(usage.replace("'", '"'))


def tokens(server, name, system):
    """The length of the prompt that the model should see."""
    turns = [{"role": "system", "content": system}, {"role": "user", "content": QUESTION}]
    plain = {"prompt": f"{system}\n\n{QUESTION}" if system else QUESTION}
    body = plain if name.startswith("plain") else {"messages": turns}
    return send(server, "/tokenize", body).json()["count"]


@every_shape
@both_ways
def test_the_guardrail_example_works_on_every_shape(server, name, stream):
    with pytest.raises(InvalidRequest, match="not allowed"):
        run(server, shapes("My PASSWORD is", stream)[name], **TEAM)

    job = shapes(QUESTION, stream, schema={"type": "string", "enum": ["a@b"]})[name]
    output, request_id = run(server, job, **TEAM)
    assert answer_text(output, stream).strip() == '"a(at)b"'
    assert "@" not in json.dumps(output).replace('a@b\\"]', "").replace('a@b"]', "")
    usage, line = guards_usage(server, request_id), logged(server, request_id)
    assert usage["input"] == line["input_tokens"] == tokens(server, name, GUARDS)
    assert usage["output"] == line["output_tokens"] > 0


def test_a_responses_stream_repeats_the_changed_text(server):
    job = shapes(QUESTION, True, schema={"type": "string", "enum": ["a@b"]})["responses text"]
    by_type = {event["type"]: event for event in events(run(server, job, **TEAM)[0])}
    repeats = [
        by_type["response.output_text.done"],
        by_type["response.content_part.done"]["part"],
        by_type["response.output_item.done"]["item"]["content"][0],
        by_type["response.completed"]["response"]["output"][0]["content"][0],
    ]
    assert [repeat["text"].strip() for repeat in repeats] == ['"a(at)b"'] * 4


@every_shape
def test_the_default_system_prompt_is_for_every_conversation(server, name):
    _, request_id = run(server, shapes(QUESTION, length=1)[name])
    system = "" if name.startswith("plain") else DEFAULT
    assert logged(server, request_id)["input_tokens"] == tokens(server, name, system)


@pytest.mark.parametrize("name", ["native messages", "chat"])
@both_ways
def test_a_cancelled_jobs_tokens_reach_the_wrap(server, name, stream):
    job = shapes(QUESTION, stream, length=1900)[name]
    job.get("openai_input", job).update(ignore_eos=True, n=2, temperature=1)
    job_id = send(server, "/run", {"input": job}, **TEAM).json()["id"]
    while not re.search(r"num_requests_running\S* [1-9]", send(server, "/metrics").text):
        pass
    run(server, {"prompt": "Hi", "max_tokens": 3, "ignore_eos": True})  # They share these steps.
    send(server, f"/cancel/{job_id}", {"now": True})
    usage, line = guards_usage(server, job_id), logged(server, job_id)
    assert line["outcome"] == "stopped"
    assert usage["input"] == tokens(server, name, GUARDS)
    assert 6 <= usage["output"] <= line["output_tokens"] < 3800


@pytest.mark.parametrize("name", ["native messages", "chat", "responses text", "messages"])
def test_a_traceparent_is_the_parent_of_vllms_span(server, receiver, name):
    trace, parent = uuid.uuid4().hex, uuid.uuid4().hex[:16]
    run(server, shapes(QUESTION, length=1)[name], traceparent=f"00-{trace}-{parent}-01")
    while (span := receiver.spans.get(timeout=60)).trace_id.hex() != trace:
        pass
    assert (span.name, span.parent_span_id.hex()) == ("llm_request", parent)


@pytest.mark.parametrize(
    ("name", "stream"),
    [("plain native", False), ("native messages", True), ("chat", True), ("messages", False)],
)
def test_a_wraps_salt_keeps_callers_apart_whatever_their_own(server, name, stream):
    def hits():
        return re.search(r"\nvllm:prefix_cache_hits_total\S* (\S+)", send(server, "/metrics").text)[
            1
        ]

    def finds_cached(tenant, own_salt=None):
        before, job = hits(), shapes(LONG, stream, length=1)[name]
        job.get("openai_input", job.get("body", job))["cache_salt"] = own_salt
        run(server, job, **{"X-Tenant": tenant})
        return hits() != before

    blue, red = uuid.uuid4().hex, uuid.uuid4().hex
    assert not finds_cached(blue)
    assert not finds_cached(red)
    assert not finds_cached(red, own_salt=blue)
    assert not finds_cached(None, own_salt=blue)
    assert finds_cached(blue)


def test_a_call_without_the_key_is_refused(server):
    with pytest.raises(HTTPError, match="401"):
        call(server, "/v1/models")


def test_a_request_id_is_returned_and_logged(server):
    body = shapes(QUESTION, stream=True, length=2)["chat"]["openai_input"]
    response = send(server, CHAT, body, **{"X-Request-Id": "order 66"})
    assert response.headers["X-Request-Id"] == "order 66"
    assert logged(server, "order 66")["outcome"] == "completed"


def test_every_line_of_the_log_is_an_object_without_the_key(server):
    entries = [json.loads(line) for line in server.log.splitlines()]
    engines = [one for one in entries if one["pid"] != server.pid and "vllm." in one["logger"]]
    assert "INFO" in {entry["level"] for entry in engines}
    assert all(entry["time"] and entry["message"] for entry in entries)
    assert KEY not in server.log
