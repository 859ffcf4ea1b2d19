"""Starts a worker on vLLM's image. This file, less its comments, is the container's command."""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from importlib.metadata import Distribution
from pathlib import Path

INSTALL_FAILED = "podllm could not be installed"
UNUSED = b"boto3\ncolorama\ninquirerpy\nprettytable\nwatchdog\n"
"""What RunPod's SDK needs only for its own commands and uploads."""


def run(*command: str | Path, stdin: bytes = b"") -> bytes:
    env = os.environ | {"UV_COMPILE_BYTECODE": "0"}  # It would go through the whole image.
    done = subprocess.run(command, input=stdin, stdout=subprocess.PIPE, env=env)
    if done.returncode:  # CalledProcessError would quote the URL, with its secrets.
        raise OSError(f"{command[0]} ended with code {done.returncode}")
    return done.stdout


def unpack(url: str, folder: Path) -> Path:
    """Fetch a wheel or a source archive, and return the folder to import podllm from."""
    file = folder / "package"
    run("curl", "-fgLsS", "--retry", "3", "--max-time", "120", "--output", file, "--url", url)
    kind, _, digest = url.partition("#")[2].partition("=")
    if kind and hashlib.new(kind, file.read_bytes()).hexdigest() != digest.lower():
        raise ValueError(f"the package does not match its {kind}")
    shutil.unpack_archive(file, folder, "zip" if zipfile.is_zipfile(file) else "tar")
    if (folder / "podllm/__init__.py").exists():
        return folder
    (package,) = folder.glob("**/src/podllm")
    project = tomllib.loads((package.parents[1] / "pyproject.toml").read_text())["project"]
    fields = ["Name: podllm", f"Version: {project['version']}"]
    fields += [f"Requires-Dist: {need}" for need in project["dependencies"]]
    entries = []
    for group, names in project.get("entry-points", {}).items():
        entries += [f"[{group}]", *map("=".join, names.items())]
    (info := package.with_suffix(".dist-info")).mkdir()
    (info / "METADATA").write_text("\n".join(fields))
    (info / "entry_points.txt").write_text("\n".join(entries))
    return package.parent


def install(url: str) -> Path:
    """Add what podllm needs and the image lacks, at the package's pins. Replace nothing."""
    folder = Path(tempfile.mkdtemp())
    site = unpack(url, folder)
    (podllm,) = Distribution.discover(name="podllm", path=[str(site)])
    options = [f"--python={sys.executable}", "--no-cache"]
    kept = folder / "kept.txt"
    kept.write_bytes(UNUSED + run("uv", "pip", "list", "--format=freeze", *options))
    options += [f"--excludes={kept}", "--no-build", "--break-system-packages"]
    options += [f"--constraints={pins}" for pins in folder.glob("**/requirements-gpu.txt")]
    run("uv", "pip", "install", *options, "-r-", stdin="\n".join(podllm.requires or []).encode())
    return site


if __name__ == "__main__":
    try:
        paths = [str(install(sys.argv[1].removeprefix("podllm @ "))), os.getenv("PYTHONPATH")]
    except Exception as error:
        sys.exit(f"{error!r}\n{INSTALL_FAILED}")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    os.execl(sys.executable, sys.executable, "-u", "-c", "import podllm; podllm.run()")
