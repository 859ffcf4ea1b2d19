""".runpod/, held to the settings that podllm and vLLM really have."""

import json
import re
import tomllib

import pytest
import requests
from packaging.requirements import Requirement

from builder.tools import ROOT, pins_file
from podllm.config import Settings
from podllm.config.aliases import main_name
from podllm.vllm_releases import RELEASES, SHIPPED
from tests.support.models import SMOL
from tests.support.process import Process

HUB = json.loads((ROOT / ".runpod/hub.json").read_text())["config"]
HUB_TESTS = json.loads((ROOT / ".runpod/tests.json").read_text())
FORM = {field["key"]: field["input"] for field in HUB["env"]}
TYPES = {"string": (str,), "huggingface": (str,), "number": (int, float), "boolean": (bool,)}

DESCRIBE_VLLM = """
import json
from podllm.engine.start.options.parser import Parser
print("vLLM:", json.dumps({"defaults": vars(Parser().parse_args([]))}, default=str))
"""


@pytest.fixture(scope="module")
def vllm():
    with Process("-c", DESCRIBE_VLLM) as process:
        return json.loads(process.wait_for(r"vLLM: (\{.*\})\n")[1])


@pytest.mark.engine
def test_every_field_is_a_setting_and_shows_its_true_default(vllm):
    defaults = {"hf_token": None, "vllm_extra_args": None}
    defaults |= vllm["defaults"] | Settings().model_dump()
    for key, field in FORM.items():
        name = main_name(key.lower())
        assert name in defaults, key
        if "default" in field:
            assert field["default"] == defaults[name], key
            assert type(field["default"]) in TYPES[field["type"]], key


@pytest.mark.parametrize("config", [HUB, HUB_TESTS["config"]], ids=["listing", "tests"])
def test_hosts_with_the_images_cuda_or_a_later_one_are_allowed(config):
    """RunPod matches these exactly, and a newer driver runs an older CUDA."""
    minors = re.findall(r"^nvidia-cuda-\w+==13\.(\d+)", pins_file("gpu").read_text(), re.MULTILINE)
    newest = max(map(int, minors))
    oldest = int(SHIPPED.cuda.removeprefix("13."))
    assert config["allowedCudaVersions"] == [f"13.{minor}" for minor in range(oldest, newest + 1)]


def test_the_image_the_pins_and_the_extra_follow_the_checked_releases():
    assert f"ARG VLLM_VERSION=v{SHIPPED.version}\n" in (ROOT / "Dockerfile").read_text()
    assert f"\nvllm=={SHIPPED.version}\n" in pins_file("gpu").read_text()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    releases = [f"0.{minor}.0" for minor in range(100)] + [f"{SHIPPED.version[:-1]}1"]
    assert set(Requirement(extras["gpu"][0]).specifier.filter(releases)) == set(RELEASES)


def test_what_is_found_automatically_is_left_empty():
    given = [preset["defaults"] for preset in HUB["presets"]]
    given.append({variable["key"] for variable in HUB_TESTS["config"]["env"]})
    for key in ("NUM_GPU_SHARD", "MAX_MODEL_LEN", "TOOL_CALL_PARSER"):
        assert "default" not in FORM[key]
        assert not any(key in values for values in given)
    assert "ENABLE_AUTO_TOOL_CHOICE" not in FORM  # An unticked box would turn tools off.


def test_presets_fill_the_form_and_set_reasoning_apart():
    for preset in HUB["presets"]:
        assert "MODEL_NAME" in preset["defaults"]
        for key, value in preset["defaults"].items():
            assert type(value) in TYPES[FORM[key]["type"]], key
        chats = "embeddings" not in preset["name"]
        assert preset["defaults"].get("REASONING_PARSER") == ("auto" if chats else None)


@pytest.mark.engine
@pytest.mark.parametrize("test", HUB_TESTS["tests"], ids=lambda test: test["name"])
def test_the_hubs_own_tests_pass(smol_server, test):
    assert HUB_TESTS["config"]["env"] == [{"key": "MODEL_NAME", "value": SMOL}]
    url = f"{smol_server.url}/runsync?wait={test['timeout']}"
    job = requests.post(url, json={"input": test["input"]}).json()
    assert job["status"] == "COMPLETED", job
    assert job["output"][-1]["choices"][0]["finish_reason"] in ("stop", "length")
    assert "warnings" not in job["output"][-1]
