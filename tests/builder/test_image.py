"""The Dockerfile, and the scripts that are its RUN steps."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from builder.tools import ROOT, get_uv, pins_file
from podllm.config import baked
from podllm.config.aliases import main_name
from podllm.deploy import stock_image
from tests.models.samples import MODEL
from tests.support.environment import child_environment
from tests.support.hub import TOKEN, Hub

DOCKERFILE = (ROOT / "Dockerfile").read_text()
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
    base = re.search(r"ARG BASE_IMAGE=(\S+)", DOCKERFILE)[1]
    assert base.replace("${VLLM_VERSION}", f"v{version}") == stock_image.IMAGE


def test_baking_records_every_build_argument_that_describes_the_model():
    lines = re.findall(r"^ARG (.*)", DOCKERFILE.partition("install_in_image")[2], re.MULTILINE)
    names = {main_name(name.lower()) for name in re.findall(r"(\w+)=", " ".join(lines))}
    assert {"model", "revision", "tokenizer", "tokenizer_revision"} <= names <= {*baked.RECORDED}


@pytest.mark.long
def test_installing_leaves_the_images_vllm_torch_and_fastapi_alone(image_python, tmp_path):
    (site,) = tmp_path.glob("lib/*/site-packages")
    add_package(site, "torch", "2.0.0+cu130")
    add_package(site, "flashinfer_python", "0.1.0")
    needs = ["torch==2.0.0", "fastapi[standard]<0.137"]
    add_package(site, "vllm", "0.99.0", *needs, "iniconfig; extra == 'audio'")

    step = run_step(image_python, "install_in_image", EXTRA_PACKAGES="'sniffio>=1.3'")

    assert step.returncode == 0, step.stdout
    found = versions(image_python)
    assert [found[name] for name in ("vllm", "torch", "fastapi")] == (
        ["0.99.0", "2.0.0+cu130", OLD_FASTAPI]
    )
    assert f"\nrunpod=={found['runpod']}\n" in pins_file("gpu").read_text()
    for command in ("download-kernels", "model_info"):  # Tried, though this vLLM is only a name.
        assert f"{command} failed, so each cold start" in step.stdout
    assert {"iniconfig", "sniffio"} <= found.keys()
    for package in ("podllm", "fastapi"):
        assert any(site.glob(f"{package}/__pycache__/__init__.*.pyc"))
    subprocess.run(
        [image_python, "-c", "import podllm.start.boot, runpod"], check=True, cwd=tmp_path
    )


def test_installing_refuses_an_image_without_vllm(image_python):
    step = run_step(image_python, "install_in_image")
    assert step.returncode == 1
    assert "has no vLLM" in step.stdout


def test_without_a_model_name_nothing_is_baked(tmp_path):
    variables = {"MODEL_NAME": "", "BAKED_MODEL_PATH": tmp_path / "baked"}
    step = run_step(sys.executable, "bake_model", tmp_path / "no-secret", **variables)
    assert step.returncode == 0, step.stdout
    assert not any(tmp_path.iterdir())


def bake_private_model(secret, layer):
    with Hub() as hub:
        hub.publish("Org/Private", MODEL, access="private")
        variables = {"MODEL_NAME": "Org/Private", "BAKED_MODEL_PATH": layer / "baked"}
        return run_step(
            sys.executable, "bake_model", secret, HOME=layer, **variables, **hub.environment
        )


def test_the_secret_opens_a_private_model_and_reaches_no_layer(tmp_path):
    secret, layer = tmp_path / "secret", tmp_path / "layer"
    secret.write_text(TOKEN + "\n")
    step = bake_private_model(secret, layer)

    assert step.returncode == 0, step.stdout
    written = [file.read_bytes() for file in layer.rglob("*") if file.is_file()]
    assert MODEL["model.safetensors"] in written
    assert TOKEN.encode() not in b"".join([step.stdout.encode(), *written])


def test_a_model_that_cannot_be_baked_fails_the_build(tmp_path):
    step = bake_private_model(tmp_path / "no-secret", tmp_path / "layer")
    assert step.returncode == 1
    assert "HF_TOKEN" in step.stdout
