"""The start command, run with real curl and a uv that only says how it was called."""

import hashlib
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from podllm.deploy.stock_image import IMAGE, start_command
from podllm.deploy.stock_start import INSTALL_FAILED, UNUSED
from podllm.errors import InvalidRequest
from tests.support.environment import child_environment
from tests.support.process import ROOT

UV = '[ "$2" = list ] && echo vllm==0.36.0 || { printf "%s\\n" "$@" >call; cat >needs; }'


def run(package, uv=UV):
    """Run it in the test's folder, where uv leaves its arguments and its input."""
    for name, script in {"uv": uv, "python3": f'exec "{sys.executable}" "$@"'}.items():
        Path(name).write_text(f"#!/bin/sh\n{script}\n")
        Path(name).chmod(0o755)
    variables = {"PATH": f"{Path.cwd()}:/usr/bin:/bin", "TMPDIR": str(Path.cwd())}
    return subprocess.run(start_command(package), env=variables, capture_output=True, text=True)


def option_file(name):
    return Path(re.search(f"--{name}=(.+)", Path("call").read_text())[1]).read_text().split()


@pytest.fixture
def wheel(git_host, tmp_path):
    site = shutil.copytree(git_host.folder / "src", tmp_path / "site")
    (info := site / "podllm-7.dist-info").mkdir()
    (info / "METADATA").write_text("Name: podllm\nVersion: 7\nRequires-Dist: runpod>=1\n")
    (info / "entry_points.txt").write_text("[vllm.general_plugins]\nhide = podllm:run\n")
    shutil.copytree(git_host.folder / "builder", info / "extra_metadata")
    return Path(shutil.make_archive("podllm", "zip", site)).rename(tmp_path / "podllm-7.whl")


@pytest.mark.parametrize("kind", ["wheel", "archive", "zip"])
def test_it_adds_only_what_the_image_lacks_and_runs_that_podllm(git_host, wheel, kind):
    git_host.login = "me:s3cret"
    package = {
        "wheel": f"{wheel}#sha256={hashlib.sha256(wheel.read_bytes()).hexdigest()}",
        "archive": git_host.archive_url("HEAD").replace("://", "://me:s3cret@"),
        "zip": shutil.make_archive("source", "zip", git_host.folder),
    }[kind]
    ended = run(package)
    assert (ended.stdout, ended.stderr) == ("podllm 7 runs, with the plugin podllm:run\n", "")
    assert Path("needs").read_text() == "runpod>=1"
    assert {"vllm==0.36.0", "boto3"} <= set(option_file("excludes"))
    assert option_file("constraints") == ["runpod==1.12.0"]


def test_a_url_stays_text(git_host):
    ended = run(git_host.archive_url("HEAD") + "?a=$(>made)&b=`>made`;'\"{1,2}[1-2]")
    assert (ended.returncode, Path("made").exists()) == (0, False)


@pytest.mark.parametrize("fault", ["404", "checksum", "no archive", "uv"])
def test_a_failed_install_says_so_without_secrets_and_starts_nothing(git_host, fault):
    url = git_host.archive_url("v9" if fault == "404" else "HEAD").replace("://", "://me:s3cret@")
    if fault == "no archive":
        git_host.login, git_host.has_sign_in_page = "other:login", True
    checksum = "#sha256=00" if fault == "checksum" else ""
    ended = run(f"{url}?signature=s3cret{checksum}", "exit 1" if fault == "uv" else UV)
    assert (ended.returncode, ended.stdout) == (1, "")
    assert ended.stderr.splitlines()[-1] == INSTALL_FAILED
    assert "s3cret" not in ended.stderr


def test_the_sdk_works_without_the_packages_that_are_left_out():
    names = UNUSED.decode().replace("inquirerpy", "InquirerPy").split()
    program = f"import sys; sys.modules.update(dict.fromkeys({names})); import runpod.serverless"
    subprocess.run([sys.executable, "-c", program], env=child_environment(), check=True)


@pytest.mark.parametrize(
    "package",
    ["podllm", "podllm==0.1.0", "", "-r x.whl", "dist/podllm.whl", "git+ssh://me:s3cret@host/x"],
)
def test_a_name_is_never_installed(package):
    with pytest.raises(InvalidRequest, match="--package must be a wheel's URL") as refused:
        start_command(package)
    assert "s3cret" not in refused.value.message


def test_the_stock_image_is_the_one_that_the_dockerfile_builds_on():
    version = re.search(r"VLLM_VERSION=(\S+)", (ROOT / "Dockerfile").read_text())[1]
    assert f"vllm/vllm-openai:{version}" == IMAGE
