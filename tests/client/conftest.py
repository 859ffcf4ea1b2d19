import pytest


@pytest.fixture
def no_retry_pauses(monkeypatch):
    monkeypatch.setattr("podllm.client.connection.RETRY_PAUSES", (0, 0, 0))
