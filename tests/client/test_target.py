import pytest

from podllm import InvalidRequest
from podllm.client.target import find_target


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


def test_a_proxy_is_used_for_other_hosts_only(monkeypatch):
    for scheme in ("http", "https"):
        monkeypatch.setenv(f"{scheme}_proxy", "http://proxy.example:3128")
    monkeypatch.setenv("no_proxy", "inside.example")
    assert find_target("abc", "key", {}).proxy == "http://proxy.example:3128"
    assert find_target("https://inside.example", None, {}).proxy is None
    assert find_target("http://localhost:8000", None, {}).proxy is None
