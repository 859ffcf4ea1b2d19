"""`podllm serve` and load-balancer mode as whole processes, with the fake engine."""

import asyncio
import json
import os
import signal
import socket
from contextlib import contextmanager

import aiohttp
import httpx
import openai
import pytest

from tests.support.fake_engine import counted
from tests.support.process import READY, Process
from tests.support.servers import FAKE, serve
from tests.support.survivors import survivors


def job(prompt, tokens=3, **fields):
    return {"input": {"prompt": prompt, "max_tokens": tokens, **fields}}


def text_of(chunks):
    return "".join(chunk["choices"][0]["text"] for chunk in chunks)


def connect(server):
    port = server.wait_for(r"Listening on http://\S+:(\d+)")[1]
    return httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120)


def wait_for_status(http, path, status):
    while http.get(path).status_code != status:
        pass


@pytest.fixture
def gate(tmp_path):
    """The fake engine loads until this is written to."""
    os.mkfifo(tmp_path / "gate")
    return tmp_path / "gate"


@contextmanager
def load_balancer(**variables):
    """Yield the process, a client of its routes and one of its health port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    variables |= {"LOAD_BALANCER": "true", "PORT": 0, "PORT_HEALTH": port}
    with (
        Process(*FAKE, "handler", **variables) as server,
        connect(server) as http,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120) as health,
    ):
        yield server, http, health


async def test_2000_jobs_from_200_clients_all_end_correctly(fake_server):
    async def by_runsync(http, tokens):
        async with http.post("/runsync", json=job("Hi", tokens)) as response:
            return text_of((await response.json())["output"])

    async def by_polling(http, tokens):
        async with http.post("/run", json=job("Hi", tokens, stream=True)) as response:
            path = f"/stream/{(await response.json())['id']}"
        chunks = []
        while True:
            async with http.get(path) as response:
                news = await response.json()
            chunks += [item["output"] for item in news["stream"]]
            if news["status"] not in ("IN_QUEUE", "IN_PROGRESS") and not news["stream"]:
                assert news["status"] == "COMPLETED"
                return text_of(chunks)

    async def by_sse(http, tokens):
        body = {"prompt": "Hi", "max_tokens": tokens, "stream": True}
        async with http.post("/v1/completions", json=body) as response:
            *events, done = (await response.text()).strip().split("\n\n")
        assert done == "data: [DONE]"
        return text_of(json.loads(event.removeprefix("data:")) for event in events)

    async def client(number):
        async with aiohttp.ClientSession(fake_server.url) as http:
            for turn in range(number, number + 10):
                ask, tokens = (by_runsync, by_polling, by_sse)[turn % 3], 1 + turn % 23
                assert await ask(http, tokens) == counted(tokens)

    async def count_jobs():
        async with aiohttp.request("GET", f"{fake_server.url}/health") as response:
            return (await response.json())["jobs"]

    before = await count_jobs()
    await asyncio.gather(*map(client, range(200)))
    after = await count_jobs()
    assert after["completed"] - before["completed"] == 2000
    assert after["failed"] == before["failed"]


def test_slow_and_vanished_clients_do_not_keep_the_only_slot():
    def send(path, body, missing_bytes=0):
        text = json.dumps(body)
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\n"
        head += f"Content-Length: {len(text) + missing_bytes}\r\n\r\n"
        connection = socket.create_connection(("127.0.0.1", http.base_url.port))
        connection.sendall((head + text).encode())
        return connection

    def assert_others_are_served():
        assert text_of(http.post("/runsync", json=job("Hi")).json()["output"]) == counted(3)

    with serve(FAKE, MAX_CONCURRENCY=1) as server, connect(server) as http:
        with send("/run", job("Hi"), missing_bytes=1):
            assert_others_are_served()

        eight_megabytes = {"prompt": "wide", "max_tokens": 800, "stream": True}
        with send("/v1/completions", eight_megabytes) as reads_no_further:
            assert b" 200 " in reads_no_further.recv(20)
            assert_others_are_served()

        for path, body in ("/v1/completions", {"prompt": "stall"}), ("/runsync", job("stall")):
            with send(path, body):
                while not http.get("/health").json()["jobs"]["inProgress"]:
                    pass
            assert_others_are_served()


def test_a_timeout_frees_the_slot_and_a_retry_runs_again():
    with serve(FAKE, MAX_CONCURRENCY=1) as server, connect(server) as http:
        timed = {**job("stall"), "policy": {"executionTimeout": 200}}
        for body, status in (timed, "TIMED_OUT"), (job("fail"), "FAILED"):
            report = http.post("/runsync", json=body).json()
            assert report["status"] == status
            assert http.post(f"/retry/{report['id']}").json()["status"] == "IN_QUEUE"
            assert http.get(f"/status/{report['id']}?wait=60000").json()["status"] == status
        assert http.post("/runsync", json=job("Hi")).json()["status"] == "COMPLETED"


def test_an_openai_client_gets_sse_from_parsed_events_and_needs_the_key():
    def chat(client, text, **options):
        messages = [{"role": "user", "content": text}]
        return client.chat.completions.create(
            model="fake", messages=messages, max_tokens=5, stream=True, **options
        )

    with serve(FAKE, RAW_OPENAI_OUTPUT="false", PODLLM_API_KEY="s3cret-key") as server:
        with openai.OpenAI(base_url=f"{server.url}/v1", api_key="s3cret-key") as client:
            events = chat(client, "Hi")
            assert "".join(event.choices[0].delta.content for event in events) == counted(5)
            with pytest.raises(openai.BadRequestError, match="temperature"):
                chat(client, "Hi", temperature=-1)
            with pytest.raises(openai.APIError, match="failed on this job"):
                list(chat(client.with_options(max_retries=0), "fail"))
            with pytest.raises(openai.AuthenticationError):
                client.with_options(api_key="wrong").models.list()
        assert "s3cret-key" not in server.log


def test_ctrl_c_delivers_the_running_job_and_leaves_no_process():
    with serve(FAKE) as server, connect(server) as http:
        job_id = http.post("/run", json=job("slow", 50, stream=True)).json()["id"]
        while not http.get(f"/stream/{job_id}").json()["stream"]:
            pass
        family = server.descendants()
        for process in (server.popen, *family):
            process.send_signal(signal.SIGINT)
        assert text_of(http.get(f"/status/{job_id}?wait=60000").json()["output"]) == counted(50)
        assert server.wait() == 0
        assert family
        assert not survivors(family)
        assert "Traceback" not in server.log


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 0), (signal.SIGKILL, -9)])
def test_a_signal_during_the_load_leaves_no_process(gate, tmp_path, number, code):
    variables = {"FAKE_LOAD_GATE": gate, "TMPDIR": tmp_path}
    with Process(*FAKE, "serve", "--port", 0, **variables) as server, connect(server) as http:
        assert http.get("/ping").status_code == 204
        (child,) = server.descendants()
        server.popen.send_signal(number)
        assert server.wait() == code
        assert not survivors([child])


def test_a_load_balancer_sees_loading_then_ready_then_dead(gate):
    with load_balancer(FAKE_LOAD_GATE=gate, HEALTH_CHECK_PATH="/up") as (server, http, health):
        assert health.get("/up").status_code == 204
        assert health.post("/run", json=job("Hi")).status_code == 404
        early = http.post("/run", json=job("Hi", metadata="x" * 15_000_000)).json()
        assert http.get(f"/status/{early['id']}").json()["status"] == "IN_QUEUE"

        gate.write_text("")
        server.wait_for(READY)
        wait_for_status(health, "/up", 200)
        assert text_of(http.get(f"/status/{early['id']}?wait=60000").json()["output"]) == counted(3)
        assert "fake_requests_running" in http.get("/metrics").text

        assert "engine died" in http.post("/runsync", json=job("die")).json()["error"]
        wait_for_status(health, "/up", 503)
        assert "engine died" in http.get("/v1/models").json()["error"]["message"]


def test_a_load_balancers_callers_get_the_cause_of_a_failed_start():
    with load_balancer(MAX_CONCURRENCY="many") as (_, http, health):
        response = http.post("/v1/completions", json={"prompt": "Hi"})
        assert response.status_code == health.get("/ping").status_code == 503
        assert response.json()["error"]["type"] == "startup_error"
        assert "MAX_CONCURRENCY" in response.json()["error"]["message"]
        assert "MAX_CONCURRENCY" in http.post("/runsync", json=job("Hi")).json()["error"]
