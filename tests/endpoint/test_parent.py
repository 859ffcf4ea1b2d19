import asyncio
import logging
import os
import signal
import socket
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import psutil
import pytest

from podllm.config import Config, with_options
from podllm.endpoint import Address, Endpoint
from podllm.endpoint.process.parent import media_hosts
from podllm.errors import ServerError, StartupError
from tests.support.ports import reserved_port

ANY_PORT = Address(port=0)


@pytest.fixture
def start(caplog):
    caplog.set_level(logging.INFO, "podllm")

    @contextmanager
    def start(address=ANY_PORT, **settings):
        """Yield the endpoint, a client of it, and its process."""
        before = set(psutil.Process().children())
        with Endpoint(address, Config(with_options({}, settings))) as endpoint:
            (child,) = set(psutil.Process().children()) - before
            assert caplog.messages[0] == f"Listening on {endpoint.url}"
            transport = httpx.HTTPTransport(uds=address.socket_path)
            base_url = "http://socket" if address.socket_path else endpoint.url
            with httpx.Client(base_url=base_url, transport=transport, timeout=60) as http:
                yield endpoint, http, child

    return start


def ping_after(http, earlier_status):
    while (status := http.get("/ping").status_code) == earlier_status:
        pass
    return status


def test_the_health_check_follows_the_start(start):
    with start() as (endpoint, http, _):
        assert http.get("/ping").status_code == 204
        endpoint.set_ready()
        assert ping_after(http, 204) == 200
        assert http.get("/health").json()["workers"] == {"idle": 1, "running": 0}
        endpoint.set_failed(ServerError("The engine died."))
        assert ping_after(http, 200) == 503


def test_the_parent_keeps_nothing_that_a_forked_engine_could_inherit(start):
    threads = set(threading.enumerate())
    with start() as (endpoint, http, child):
        assert set(threading.enumerate()) <= threads
        own = [connection.laddr for connection in psutil.Process().net_connections("all")]
        assert ("127.0.0.1", http.base_url.port) not in own
        assert endpoint.queue_socket not in own
        assert Path(endpoint.queue_socket).parent.stat().st_mode & 0o077 == 0
    assert not child.is_running()
    assert not Path(endpoint.queue_socket).parent.exists()


async def test_metrics_include_the_engines_series(start):
    with start() as (endpoint, http, _):
        async with endpoint.sharing_metrics(lambda: "vllm:steps 7.0\n"):
            while "vllm" not in (text := (await asyncio.to_thread(http.get, "/metrics")).text):
                pass
        assert text.endswith("podllm_jobs_in_progress 0.0\nvllm:steps 7.0\n")


async def test_the_worker_is_stopped_when_the_child_dies(start):
    loop, stopped = asyncio.get_running_loop(), asyncio.Event()
    loop.add_signal_handler(signal.SIGTERM, stopped.set)

    async def work(endpoint, child):
        async with endpoint.sharing_metrics(str):
            child.kill()
            await stopped.wait()

    try:
        with start() as (endpoint, _, child), pytest.raises(ServerError, match="code -9"):
            await work(endpoint, child)
    finally:
        loop.remove_signal_handler(signal.SIGTERM)


def test_a_unix_socket_has_no_size_limit_and_keeps_no_result_once_read(start, tmp_path_factory):
    path = tmp_path_factory.mktemp("own") / "api"
    with start(Address(socket_path=str(path))) as (_, http, child):
        job_id = http.post("/run", json={"input": "x" * 31_000_000}).json()["id"]
        os.kill(child.pid, signal.SIGTERM)  # Only its parent can stop it.
        http.post(f"/cancel/{job_id}")
        assert http.get(f"/status/{job_id}").json()["status"] == "CANCELLED"
        assert http.get(f"/status/{job_id}").status_code == 404
    assert not any(path.parent.iterdir())


@pytest.mark.parametrize(
    "environ",
    [
        {"ALLOWED_MEDIA_DOMAINS": "a.test, b.test"},
        {"VLLM_EXTRA_ARGS": "--allowed-media-domains a.test b.test"},
    ],
)
def test_webhook_hosts_are_the_allowed_media_domains(environ):
    assert media_hosts(Config(environ)) == ["a.test", "b.test"]


def test_a_port_in_use_is_named(start):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        message = f"Port {port} .* already in use"
        with pytest.raises(StartupError, match=message), start(Address(port=port)):
            pass


@pytest.mark.parametrize("in_use", [False, True])
def test_a_free_port_stands_in_only_for_one_in_use(start, in_use):
    with reserved_port() as port, ExitStack() as others:
        if in_use:
            others.enter_context(socket.create_server(("127.0.0.1", port)))
        with start(Address(port=port, or_free_port=True)) as (_, http, _child):
            assert (http.base_url.port != port) is in_use
            assert http.get("/ping").status_code == 204


@pytest.mark.parametrize("host", ["0.0.0.0", "::", ""])
def test_an_open_address_needs_a_key(start, host):
    with pytest.raises(StartupError, match="PODLLM_API_KEY"), start(Address(host, 0)):
        pass


@pytest.mark.parametrize(
    ("no_auth", "settings"),
    [(True, {}), (False, {"podllm_api_key": "secret"}), (False, {"load_balancer": True})],
)
def test_a_key_or_a_waiver_opens_the_address(start, no_auth, settings):
    with start(Address("0.0.0.0", 0, no_auth=no_auth), **settings) as (_, http, child):
        assert http.base_url.host == "0.0.0.0"
        assert http.get(http.base_url.copy_with(host="127.0.0.1", path="/ping")).status_code == 204
        assert "secret" not in " ".join(child.cmdline())


def test_a_load_balancers_address_comes_from_runpods_variables():
    assert Address.for_load_balancer({}) == Address("0.0.0.0", 80, no_auth=True)
    assert Address.for_load_balancer({"PORT": "81", "PORT_HEALTH": "81"}).health_port is None
    given = {"PORT": "81", "PORT_HEALTH": " 82 ", "HEALTH_CHECK_PATH": "up"}
    address = Address.for_load_balancer(given)
    assert (address.port, address.health_port, address.health_path) == (81, 82, "/up")


@pytest.mark.parametrize(
    ("name", "value"), [("PORT", "http"), ("PORT_HEALTH", "65536"), ("HEALTH_CHECK_PATH", "/{a")]
)
def test_a_bad_load_balancer_variable_is_named(name, value):
    with pytest.raises(StartupError, match=f"{name} must"):
        Address.for_load_balancer({name: value})
