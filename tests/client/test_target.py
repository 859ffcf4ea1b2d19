import asyncio

import pytest

from podllm import Generator, InvalidRequest
from podllm.client.target import find_target
from tests.client.scripted_endpoint import scripted


@pytest.mark.parametrize(
    ("endpoint", "url"),
    [
        (" abc123\n", "https://api.runpod.ai/v2/abc123"),
        ("run", "https://api.runpod.ai/v2/run"),
        ("https://api.runpod.ai/v2/abc123/runsync", "https://api.runpod.ai/v2/abc123"),
        ("https://api.runpod.ai/v2/abc123/openai/v1/", "https://api.runpod.ai/v2/abc123"),
        ("http://127.0.0.1:8000/", "http://127.0.0.1:8000"),
        ("http://127.0.0.1:8000/v1", "http://127.0.0.1:8000"),
    ],
)
def test_an_id_or_a_pasted_url_becomes_the_endpoints_url(endpoint, url):
    assert find_target(endpoint, "key", {}).url == url


@pytest.mark.parametrize(
    "endpoint", ["", None, "localhost:8000", "owner/model", "ftp://host", "http://host:port"]
)
def test_anything_else_is_refused(endpoint):
    with pytest.raises(InvalidRequest, match="must be an id, or a URL"):
        find_target(endpoint, "key", {})


def test_the_argument_wins_over_the_environments_key_and_neither_is_shown():
    target = find_target("abc", "Bearer given\n", {"RUNPOD_API_KEY": "ambient"})
    assert target.api_key == "given"
    assert "given" not in repr(target)


def test_only_runpod_itself_needs_a_key():
    assert find_target("http://127.0.0.1:8000", None, {}).api_key is None
    with pytest.raises(InvalidRequest, match="RUNPOD_API_KEY"):
        find_target("abc", None, {})


@pytest.mark.parametrize(
    ("endpoint", "key"),
    [
        ("abc", "account"),
        ("https://api.runpod.ai/v2/abc", "account"),
        ("https://abc.api.runpod.ai/v1", "account"),
        ("https://gateway.example/runpod/abc", "account"),
        ("https://gateway.example/runpod-other/abc", "own"),
        ("http://api.runpod.ai/v2/abc", "own"),
        ("https://api.runpod.ai.example/v2/abc", "own"),
        ("https://other.example/api.runpod.ai/", "own"),
        ("https://abc-8000.proxy.runpod.net", "own"),  # Anybody's pod.
        ("http://127.0.0.1:8000", "own"),
    ],
)
def test_the_accounts_key_goes_only_to_runpod_or_the_configured_base_url(endpoint, key):
    environ = {"RUNPOD_API_KEY": "account", "PODLLM_API_KEY": "own"}
    environ["RUNPOD_ENDPOINT_BASE_URL"] = "https://gateway.example/runpod/"
    assert find_target(endpoint, None, environ).api_key == key


async def test_another_server_never_sees_the_accounts_key(monkeypatch):
    monkeypatch.setenv("RUNPOD_API_KEY", "account")
    monkeypatch.delenv("PODLLM_API_KEY", raising=False)

    def generate(url):
        with Generator.connect(url) as llm:
            llm.generate("a")

    async with scripted() as endpoint:
        await asyncio.to_thread(generate, endpoint.url)
        monkeypatch.setenv("PODLLM_API_KEY", "own")
        await asyncio.to_thread(generate, endpoint.url)
    assert endpoint.keys == {None, "Bearer own"}


def test_a_proxy_is_used_for_other_hosts_only(monkeypatch):
    for scheme in ("http", "https"):
        monkeypatch.setenv(f"{scheme}_proxy", "http://proxy.example:3128")
    monkeypatch.setenv("no_proxy", "inside.example")
    assert find_target("abc", "key", {}).proxy == "http://proxy.example:3128"
    assert find_target("https://inside.example", None, {}).proxy is None
    assert find_target("http://localhost:8000", None, {}).proxy is None
