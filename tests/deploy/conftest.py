import io
import json
import os
import socket
import sys
from dataclasses import dataclass
from importlib.metadata import Distribution
from types import SimpleNamespace
from unittest import mock

import pytest
from huggingface_hub import constants

from podllm.cli import main
from podllm.client import management
from podllm.deploy import endpoints, package, worker_logs
from podllm.deploy.variables import is_setting
from tests.support.git_host import GitHost, commit_all
from tests.support.hub import hub_in_this_process
from tests.support.model_configs import LLAMA_8B
from tests.support.runpod_api import RunPod

# These are no URLs, so a command that is not pointed at the stand-in fails before it dials.
NO_PLATFORM = dict.fromkeys(("RUNPOD_API_BASE_URL", "RUNPOD_ENDPOINT_BASE_URL"), "nowhere")
NO_PLATFORM["RUNPOD_API_KEY"] = ""
SMALL_PODLLM = {
    "pyproject.toml": """\
[project]
version = "7"
dependencies = ["runpod>=1"]
entry-points."vllm.general_plugins".hide = "podllm:run"
""",
    "builder/requirements-gpu.txt": "runpod==1.12.0",
    "src/podllm/__init__.py": """\
from importlib.metadata import distribution, version
def run():
    (plugin,) = distribution("podllm").entry_points.select(group="vllm.general_plugins")
    print(f"podllm {version('podllm')} runs, with the plugin {plugin.value}")
""",
}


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


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    """Fails a test that would dial another host, before the name is looked up."""
    look_up, refused = socket.getaddrinfo, []

    def guarded(host, *arguments, **options):
        if host in ("127.0.0.1", "localhost"):
            return look_up(host, *arguments, **options)
        refused.append(host)
        raise socket.gaierror(f"{host} is no loopback server")

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    yield
    assert refused == []


@pytest.fixture(autouse=True)
def came_from(monkeypatch, tmp_path):
    """Writes podllm's direct_url.json. It has none at first, so no real remote is dialled."""
    own = SimpleNamespace(distribution=lambda _: Distribution.at(tmp_path))
    monkeypatch.setattr(package, "metadata", own)
    return lambda **origin: (tmp_path / "direct_url.json").write_text(json.dumps(origin))


@pytest.fixture
def git_host(tmp_path):
    """Has one `commit`, of a podllm that only prints its version."""
    with GitHost(tmp_path / "repository") as host:
        for name, text in SMALL_PODLLM.items():
            (host.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (host.folder / name).write_text(text)
        host.commit = commit_all(host.folder)
        yield host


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
