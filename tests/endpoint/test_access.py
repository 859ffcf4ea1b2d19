import pytest

from podllm.endpoint.control import Exposure
from tests.endpoint.rig import open_rig

JOB = {"input": {}}
KEY = "s3cret"


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Authorization": KEY}, 200),
        ({"Authorization": f"Bearer {KEY}"}, 200),
        ({"Authorization": f"bearer {KEY}", "Host": "proxy.test", "Origin": "null"}, 200),
        ({"x-api-key": KEY}, 200),
        ({}, 401),
        ({"Authorization": "Bearer"}, 401),
        ({"Authorization": f"Bearer {KEY}x"}, 401),
        ({"x-api-key": "clé"}, 401),
    ],
)
async def test_the_key_is_taken_in_each_clients_form(headers, status):
    async with open_rig(api_key=KEY) as rig:
        await rig.post("/run", JOB, headers=headers, status=status)


async def test_every_route_but_the_health_check_needs_the_key():
    paths = ["health", "metrics", "docs", "openapi.json", "status/ping", "v1/models", "openai/ping"]
    async with open_rig(api_key=KEY, health_path="/up") as rig:
        for prefix in ("", "/v2/abc"):
            assert {await rig.status_of(f"{prefix}/{path}") for path in paths} == {401}
            assert await rig.status_of(f"{prefix}/ping") == 204
        assert await rig.status_of("/up") == 204


async def test_the_health_check_can_take_the_place_of_another_route():
    async with open_rig(health_path="/health") as rig:
        assert await rig.status_of("/health") == 204


@pytest.mark.parametrize(
    ("headers", "on_loopback", "on_a_network"),
    [
        ({}, 200, 200),
        ({"Host": "localhost:8000"}, 200, 200),
        ({"Host": "[::1]:8000"}, 200, 200),
        ({"Host": "localhost:8000", "Origin": "http://localhost:8000"}, 200, 200),
        ({"Host": "192.0.2.1", "Origin": "http://192.0.2.1"}, 403, 200),
        ({"Host": "worker.test"}, 403, 200),
        ({"Host": "[broken"}, 403, 200),
        ({"Host": "page.test", "Origin": "http://page.test"}, 403, 403),
        ({"Host": "localhost.page.test", "Sec-Fetch-Site": "same-origin"}, 403, 403),
        ({"Origin": "https://page.test"}, 403, 403),
        ({"Host": "localhost:8000", "Origin": "http://localhost:3000"}, 403, 403),
        ({"Origin": "null"}, 403, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403, 403),
    ],
)
async def test_without_a_key_a_foreign_page_is_refused(headers, on_loopback, on_a_network):
    for exposure, status in ((Exposure.LOOPBACK, on_loopback), (Exposure.NETWORK, on_a_network)):
        async with open_rig(exposure=exposure) as rig:
            await rig.post("/run", JOB, headers=headers, status=status)
            assert (await rig.get("/health"))["jobs"]["inQueue"] == (status == 200)


async def test_a_link_from_another_site_opens_the_docs(rig):
    async with rig.http.get("/docs", headers={"Sec-Fetch-Site": "cross-site"}) as response:
        assert response.status == 200
