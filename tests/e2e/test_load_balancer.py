"""`python handler.py` with LOAD_BALANCER=true."""

import os
from contextlib import contextmanager

import httpx
import pytest

from tests.endpoint.callers import connect, job, send_crowd, text_of
from tests.support.fake_engine import counted
from tests.support.models import fast_dtype
from tests.support.ports import reserved_port
from tests.support.process import READY, ROOT, Process
from tests.support.servers import FAKE
from tests.support.survivors import survivors

FAKE_HANDLER = (*FAKE, "handler")
TOKEN_OF_ZERO = 32
"""In SmolLM2's tokenizer, where the other digits follow."""


def wait_for_status(http, path, status):
    while http.get(path).status_code != status:
        pass


@contextmanager
def load_balancer(*command, **variables):
    """Yield the process, a client of its routes and one of its health port."""
    with (
        reserved_port() as port,
        Process(*command, LOAD_BALANCER="true", PORT=0, PORT_HEALTH=port, **variables) as server,
        connect(server) as http,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120) as health,
    ):
        yield server, http, health


def test_a_load_balancer_sees_loading_then_ready_then_dead(tmp_path):
    gate = tmp_path / "gate"
    os.mkfifo(gate)
    with load_balancer(*FAKE_HANDLER, FAKE_LOAD_GATE=gate, HEALTH_CHECK_PATH="/up") as (
        server,
        http,
        health,
    ):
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
    with load_balancer(*FAKE_HANDLER, MAX_CONCURRENCY="many") as (server, http, health):
        server.wait_for("answered with this error for 10 s")
        response = http.post("/v1/completions", json={"prompt": "Hi"})
        assert response.status_code == health.get("/ping").status_code == 503
        assert response.json()["error"]["type"] == "startup_error"
        assert "MAX_CONCURRENCY" in response.json()["error"]["message"]
        assert "MAX_CONCURRENCY" in http.post("/runsync", json=job("Hi")).json()["error"]


def test_a_load_balancers_worker_that_cannot_start_exits():
    program = (
        "import podllm; from podllm.start import boot; boot._UNHEALTHY_SECONDS = 0; podllm.run()"
    )
    with Process("-c", program, LOAD_BALANCER="true", PORT=0, MAX_CONCURRENCY="many") as server:
        assert server.wait(60) == 2


@pytest.mark.engine
async def test_real_vllm_loads_serves_a_crowd_and_is_reported_dead(fast_model):
    def repeating_a_digit(client, tokens):
        digit = client % 10
        return {"allowed_token_ids": [TOKEN_OF_ZERO + digit]}, str(digit) * tokens

    model = {"MODEL_NAME": fast_model, "DTYPE": fast_dtype()}
    with load_balancer(ROOT / "handler.py", **model) as (server, http, health):
        assert health.get("/ping").status_code == 204
        server.wait_for(READY)
        await send_crowd(str(http.base_url), repeating_a_digit)
        assert health.get("/ping").status_code == 200
        assert "vllm:generation_tokens_total" in http.get("/metrics").text

        family = server.descendants()
        server.engine().kill()
        wait_for_status(health, "/ping", 503)
        assert http.post("/runsync", json=job("Hi")).json()["status"] == "FAILED"
        server.popen.terminate()
        assert server.wait() != 0
        assert not survivors(family)
