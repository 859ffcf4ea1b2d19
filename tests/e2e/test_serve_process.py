"""`podllm serve` as a whole process, with the fake engine."""

import json
import os
import signal
import socket

import openai
import pytest

from tests.endpoint.callers import connect, job, send_crowd, text_of
from tests.support.fake_engine import counted
from tests.support.process import Process
from tests.support.servers import FAKE, serve
from tests.support.survivors import survivors


async def test_2000_jobs_from_200_clients_all_end_correctly(fake_server):
    await send_crowd(fake_server.url, lambda _client, tokens: ({}, counted(tokens)))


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


def test_the_health_check_fails_while_running_jobs_get_their_grace():
    with serve(FAKE, SHUTDOWN_GRACE=600) as server, connect(server) as http:
        job_id = http.post("/run", json=job("stall", stream=True)).json()["id"]
        while not http.get(f"/stream/{job_id}").json()["stream"]:
            pass
        server.popen.send_signal(signal.SIGTERM)
        server.wait_for("Shutting down with 1 jobs")
        http.get("/metrics")  # It goes to the worker and back, behind the word that it is leaving.
        assert http.get("/ping").status_code == 503
        assert http.post(f"/cancel/{job_id}").json()["status"] == "CANCELLED"
        assert server.wait() == 0


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 0), (signal.SIGKILL, -9)])
def test_a_signal_during_the_load_leaves_no_process(tmp_path, number, code):
    os.mkfifo(tmp_path / "gate")
    variables = {"FAKE_LOAD_GATE": tmp_path / "gate", "TMPDIR": tmp_path}
    with Process(*FAKE, "serve", "--port", 0, **variables) as server, connect(server) as http:
        assert http.get("/ping").status_code == 204
        (child,) = server.descendants()
        server.popen.send_signal(number)
        assert server.wait() == code
        assert not survivors([child])
