import importlib.util
import subprocess
import tomllib
import zipapp

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from builder import tools


@pytest.mark.parametrize("engine", ["cpu", "gpu"])
def test_the_pins_cover_pyproject_and_name_no_address(engine):
    declared = tomllib.loads((tools.ROOT / "pyproject.toml").read_text())
    extras = declared["project"]["optional-dependencies"]
    wanted = declared["project"]["dependencies"] + declared["dependency-groups"]["dev"]
    wanted += extras[engine] + extras["parquet"] + extras["ray"]
    text = tools.pins_file(engine).read_text()
    pins = dict(line.split()[0].split("==") for line in text.splitlines() if line[0] != "#")

    for need in map(Requirement, wanted):
        version = pins.get(canonicalize_name(need.name))
        assert version, f"Run `make pins` for {need}."
        assert version in need.specifier, f"Run `make pins` for {need}."
    assert "://" not in text


@pytest.mark.parametrize(
    ("script", "gpus"),
    [
        ("echo NVIDIA L4; echo NVIDIA L4", ["NVIDIA L4"] * 2),
        ("echo could not communicate with the NVIDIA driver; exit 9", []),
        (None, []),
    ],
)
def test_a_gpu_counts_only_when_its_driver_answers(script, gpus, tmp_path, monkeypatch):
    if script:
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert tools.nvidia_gpus() == gpus


@pytest.fixture
def pip_zipapp(tmp_path, monkeypatch):
    """Where a Python with neither pip nor ensurepip will look for pip."""
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    monkeypatch.setenv("PIP_ZIPAPP", (tmp_path / "published.pyz").as_uri())
    return tmp_path / "published.pyz"


def test_a_python_without_ensurepip_fetches_pip(pip_zipapp, tmp_path):
    (tmp_path / "source").mkdir()
    (tmp_path / "source/__main__.py").write_text("print('fetched pip')")
    zipapp.create_archive(tmp_path / "source", pip_zipapp)
    assert subprocess.check_output(tools.get_pip(tmp_path), text=True) == "fetched pip\n"


@pytest.mark.usefixtures("pip_zipapp")
def test_when_pip_cannot_be_had_the_message_says_what_to_install(tmp_path):
    with pytest.raises(SystemExit, match="apt install python3-pip"):
        tools.get_pip(tmp_path)
