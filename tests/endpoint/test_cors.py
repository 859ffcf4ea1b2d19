import pytest

from podllm.config import Config, Findings
from tests.endpoint.rig import open_rig

PAGE = {"Origin": "http://localhost:5173", "Sec-Fetch-Site": "same-site"}
ASKING = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key"}
ALLOW = "Access-Control-Allow-Origin"


@pytest.mark.parametrize("key", [None, "s3cret"])
@pytest.mark.parametrize("origin", ["*", PAGE["Origin"]])
async def test_a_listed_page_may_call_and_read_even_a_refusal(origin, key):
    async with open_rig(allowed_origins=[origin], api_key=key) as rig:
        async with rig.http.options("/v1/chat/completions", headers=PAGE | ASKING) as answer:
            assert (answer.status, answer.headers[ALLOW]) == (204, PAGE["Origin"])
            assert answer.headers["Access-Control-Allow-Headers"] == "x-api-key"
        for path, sent, status in (
            ("/health", "s3cret", 200),
            ("/nowhere/", "s3cret", 404),
            ("/health", "wrong", 401 if key else 200),
        ):
            async with rig.http.get(path, headers=PAGE | {"x-api-key": sent}) as answer:
                assert (answer.status, answer.headers[ALLOW]) == (status, PAGE["Origin"])
                assert "X-Request-Id" in answer.headers["Access-Control-Expose-Headers"]


@pytest.mark.parametrize("key", [None, "s3cret"])
async def test_another_page_is_told_of_the_setting(key):
    async with open_rig(allowed_origins=["http://localhost:3000"], api_key=key) as rig:
        async with rig.http.options("/run", headers=PAGE | ASKING) as answer:
            assert answer.status == 403
            assert ALLOW not in answer.headers
            assert "ALLOWED_ORIGINS" in await answer.text()
        await rig.post("/run", {"input": {}}, headers=PAGE, status=401 if key else 403)


def test_origins_are_read_as_a_browser_writes_them():
    given = {"ALLOWED_ORIGINS": "https://App.example.com:443/, http://localhost:8080"}
    origins = Config(given).settings.allowed_origins
    assert origins == ("https://app.example.com", "http://localhost:8080")
    for wrong in ("localhost:5173", "https://*.example.com", "https://example.com/app"):
        Config({"ALLOWED_ORIGINS": wrong}, findings := Findings())
        assert "ALLOWED_ORIGINS must be origins such as" in findings.errors[0]
