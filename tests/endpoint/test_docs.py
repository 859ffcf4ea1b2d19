import json
import re

from fastapi.openapi.models import OpenAPI

from podllm.jobs.formats.native.input import NativeInput
from podllm.jobs.sampling import Sampling


async def test_the_docs_page_loads_the_description(rig):
    async with rig.http.get("/docs") as response:
        assert response.content_type == "text/html"
        assert "url: 'openapi.json'" in await response.text()


async def test_the_description_is_valid_and_has_every_route(rig):
    description = await rig.get("/openapi.json")
    OpenAPI.model_validate(description)
    assert {path.split("/")[1] for path in description["paths"]} == {
        *("run", "runsync", "status", "stream", "cancel", "retry", "purge-queue", "health"),
        *("status-sync", "metrics", "ping", "openai"),
    }
    referred = set(re.findall(r"#/components/schemas/(\w+)", json.dumps(description)))
    assert referred == description["components"]["schemas"].keys()


async def test_the_description_shows_a_native_jobs_fields(rig):
    schemas = (await rig.get("/openapi.json"))["components"]["schemas"]
    assert schemas["NativeJob"]["properties"].keys() >= NativeInput.model_fields.keys()
    assert {"type": "string"} in schemas["NativeJob"]["properties"]["prompt"]["anyOf"]
    assert schemas["Sampling"]["properties"].keys() == Sampling.model_fields.keys()
    assert schemas["Sampling"]["properties"]["temperature"]["type"] == "number"
