"""The Dockerfile, and the scripts that are its RUN steps."""

import json
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from builder.tools import ROOT, get_uv, pins_file
from podllm.config import baked
from podllm.config.names import main_name
from tests.support.environment import child_environment

DOCKERFILE = (ROOT / "Dockerfile").read_text()
TOKEN = "hf_" + "buildsecret" * 3
OLD_FASTAPI = "0.133.0"  # Older than the pinned one, and than the RunPod SDK asks for.


def run_step(python, step, *arguments, **variables):
    return subprocess.run(
        [python, "-m", f"builder.{step}", *arguments],
        cwd=ROOT,
        env=child_environment(**variables),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def add_package(site, name, version, *requirements):
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    lines += [f"Requires-Dist: {requirement}" for requirement in requirements]
    (site / f"{name}-{version}.dist-info").mkdir()
    (site / f"{name}-{version}.dist-info/METADATA").write_text("\n".join(lines) + "\n")


def versions(python):
    listing = subprocess.check_output([get_uv(), "pip", "list", "-p", python, "--format=json"])
    return {package["name"]: package["version"] for package in json.loads(listing)}


@pytest.fixture
def image_python(tmp_path):
    """A Python with no pip and a real FastAPI, like the base image's but for its engine."""
    python = tmp_path / "bin/python"
    subprocess.run([get_uv(), "venv", "-q", "-p", sys.executable, tmp_path], check=True)
    packages = [f"fastapi=={OLD_FASTAPI}", "packaging"]
    subprocess.run([get_uv(), "pip", "install", "-q", "-p", python, *packages], check=True)
    return python


def test_hadolint_finds_nothing():
    lint = subprocess.run([Path(sys.executable).with_name("hadolint"), ROOT / "Dockerfile"])
    assert lint.returncode == 0


def test_every_run_step_is_a_script_in_builder():
    steps = re.findall(r"^RUN (?:--mount=\S+ )?(.*)", DOCKERFILE, re.MULTILINE)
    modules = [step.removeprefix("python3 -m ").split()[0] for step in steps]
    assert modules == ["builder.install_in_image", "builder.bake_model"]


def test_the_base_image_has_the_pinned_vllm():
    version = re.search(r"ARG VLLM_VERSION=v(\S+)", DOCKERFILE)[1]
    assert f"\nvllm=={version}\n" in pins_file("gpu").read_text()


def test_baking_records_every_build_argument_that_describes_the_model():
    lines = re.findall(r"^ARG (.*)", DOCKERFILE.partition("install_in_image")[2], re.MULTILINE)
    names = {main_name(name.lower()) for name in re.findall(r"(\w+)=", " ".join(lines))}
    assert {"model", "revision", "tokenizer", "tokenizer_revision"} <= names <= {*baked.RECORDED}


def test_installing_leaves_the_images_vllm_torch_and_fastapi_alone(image_python, tmp_path):
    (site,) = tmp_path.glob("lib/*/site-packages")
    add_package(site, "torch", "2.0.0+cu130")
    needs = ["torch==2.0.0", "fastapi[standard]<0.137"]
    add_package(site, "vllm", "0.99.0", *needs, "iniconfig; extra == 'audio'")

    step = run_step(image_python, "install_in_image", EXTRA_PACKAGES="'sniffio>=1.3'")

    assert step.returncode == 0, step.stdout
    found = versions(image_python)
    assert [found[name] for name in ("vllm", "torch", "fastapi")] == (
        ["0.99.0", "2.0.0+cu130", OLD_FASTAPI]
    )
    assert f"\nrunpod=={found['runpod']}\n" in pins_file("gpu").read_text()
    assert {"iniconfig", "sniffio"} <= found.keys()
    for package in ("podllm", "fastapi"):
        assert any(site.glob(f"{package}/__pycache__/__init__.*.pyc"))
    subprocess.run([image_python, "-c", "import podllm.boot, runpod"], check=True, cwd=tmp_path)


def test_installing_refuses_an_image_without_vllm(image_python):
    step = run_step(image_python, "install_in_image")
    assert step.returncode == 1
    assert "has no vLLM" in step.stdout


def test_without_a_model_name_nothing_is_baked(tmp_path):
    variables = {"MODEL_NAME": "", "BAKED_MODEL_PATH": tmp_path / "baked"}
    step = run_step(sys.executable, "bake_model", tmp_path / "no-secret", **variables)
    assert step.returncode == 0, step.stdout
    assert not any(tmp_path.iterdir())


@pytest.fixture
def refusing_hub():
    class Refuse(BaseHTTPRequestHandler):
        def do_GET(self):
            hub.keys.add(self.headers["Authorization"])
            self.send_response(404)
            self.send_header("X-Error-Code", "RepoNotFound")
            self.end_headers()

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Refuse) as hub:
        hub.keys = set()
        threading.Thread(target=hub.serve_forever).start()
        yield hub
        hub.shutdown()


def test_the_secret_reaches_only_the_hub_and_a_failed_bake_fails_the_build(refusing_hub, tmp_path):
    secret, layer = tmp_path / "secret", tmp_path / "layer"
    secret.write_text(TOKEN + "\n")
    step = run_step(
        sys.executable,
        "bake_model",
        secret,
        MODEL_NAME="some/private-model",
        HF_ENDPOINT=f"http://127.0.0.1:{refusing_hub.server_port}",
        BAKED_MODEL_PATH=layer / "baked",
        HOME=layer,
    )
    assert step.returncode == 1
    assert "some/private-model" in step.stdout
    assert f"Bearer {TOKEN}" in refusing_hub.keys
    written = [file.read_bytes() for file in layer.rglob("*") if file.is_file()]
    assert TOKEN.encode() not in b"".join([step.stdout.encode(), *written])
