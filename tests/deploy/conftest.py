import io
import json
import os
import sys
from dataclasses import dataclass
from unittest import mock

import pytest
from huggingface_hub import constants

from podllm.cli import main
from podllm.client import management
from podllm.deploy import endpoints, worker_logs
from podllm.deploy.variables import is_setting
from tests.support.hub import hub_in_this_process
from tests.support.model_configs import LLAMA_8B
from tests.support.runpod_api import RunPod

# These are no URLs, so a command that is not pointed at the stand-in fails before it dials.
NO_PLATFORM = dict.fromkeys(("RUNPOD_API_BASE_URL", "RUNPOD_ENDPOINT_BASE_URL"), "nowhere")
NO_PLATFORM["RUNPOD_API_KEY"] = ""


@dataclass
class Ended:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    """No key, no settings and no .env of a developer's, and no address of RunPod's to fall to."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(management, "RUNPOD_API", "nowhere")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(management, "OUTAGE_PATIENCE", 0.5)
    monkeypatch.setattr(endpoints, "LOOKS_AFTER_A_LOST_REPLY", (0, 0))
    monkeypatch.setattr(worker_logs, "POLL_SECONDS", 0.05)
    monkeypatch.setattr(worker_logs, "QUIET_SECONDS", 0.5)
    kept = {name: value for name, value in os.environ.items() if not is_setting(name)}
    with mock.patch.dict(os.environ, kept | NO_PLATFORM, clear=True):
        yield


@pytest.fixture
def publish():
    """Puts a model on the stand-in hub, which has org/model from the start."""
    with hub_in_this_process() as hub:

        def publish(config, gigabytes, name="org/model", files=None, **traits):
            files = {"model.safetensors": gigabytes} | (files or {})
            sizes = {file: int(size * 1e9) for file, size in files.items()}
            contents = dict.fromkeys(files, b"w") | {"config.json": json.dumps(config).encode()}
            hub.repositories.pop(name, None)
            hub.publish(name, contents, claimed_sizes=sizes, **traits)

        publish(LLAMA_8B, 16)
        publish.hub = hub
        yield publish


@pytest.fixture
def runpod():
    with RunPod() as runpod, mock.patch.dict(os.environ, runpod.environment):
        yield runpod


@pytest.fixture
def podllm(publish):
    """Runs a command line in this process, with these variables."""

    def run(line, *more, typed="", **variables):
        streams = {"stdin": io.StringIO(typed), "stdout": io.StringIO(), "stderr": io.StringIO()}
        with (
            mock.patch.dict(os.environ, {name: str(value) for name, value in variables.items()}),
            mock.patch.multiple(sys, argv=["podllm", *line.split(), *more], **streams),
            pytest.raises(SystemExit) as ended,
        ):
            main()
        return Ended(ended.value.code, streams["stdout"].getvalue(), streams["stderr"].getvalue())

    return run


@pytest.fixture
def deploy(podllm, runpod):
    """Deploys org/model as `chat`, and sends it no job unless the line has a --wait."""

    def run(line="", *more, **variables):
        usual = "deploy org/model --name chat --image org/podllm:1 --yes --wait 0"
        return podllm(f"{usual} {line}", *more, **variables)

    return run
