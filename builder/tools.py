"""What the other scripts share. It needs only the standard library, and gets uv by itself."""

import importlib.metadata
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TOOLS = ROOT / ".tools"
UV_VERSION = "0.13.15"
PIP_ZIPAPP = "https://bootstrap.pypa.io/pip/pip.pyz"


def pins_file(engine: str) -> Path:
    return ROOT / "builder" / f"requirements-{engine}.txt"


def overrides_file(engine: str) -> Path:
    return ROOT / "builder" / ("overrides.txt" if engine == "cpu" else "overrides-gpu.txt")


def package_folder(name: str) -> Path:
    """Where an installed package lies, without importing it."""
    spec = importlib.util.find_spec(name)
    if not spec or not spec.origin:
        sys.exit(f"{name} is not installed. Run: make setup")
    return Path(spec.origin).parent


def nvidia_gpus() -> list[str]:
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    listing = subprocess.run(query, capture_output=True, text=True, check=False)
    return listing.stdout.splitlines() if listing.returncode == 0 else []


def run(*command: object, cwd: Path = ROOT) -> None:
    """Run a command, and end this program if it fails."""
    words = [str(word) for word in command]
    code = subprocess.run(words, cwd=cwd, check=False).returncode
    if code:
        sys.exit(f"This command failed with exit code {code}: {shlex.join(words)}")


def get_uv(tools: Path = TOOLS) -> Path:
    folder = tools / f"uv-{UV_VERSION}"
    uv = folder / "bin" / "uv"
    if not uv.exists():
        with tempfile.TemporaryDirectory() as scratch:
            pip = get_pip(Path(scratch))
            run(*pip, "install", "--quiet", "--upgrade", "--target", folder, f"uv=={UV_VERSION}")
    return uv


def get_pip(scratch: Path) -> list[str]:
    """Return a command that runs pip. Debian's and Ubuntu's Python come without any."""
    if any(importlib.metadata.distributions(name="pip")):  # `find_spec` would upset setuptools.
        return [sys.executable, "-m", "pip"]
    if importlib.util.find_spec("ensurepip"):
        run(sys.executable, "-m", "venv", scratch / "pip")
        return [str(scratch / "pip/bin/python"), "-m", "pip"]
    address = os.environ.get("PIP_ZIPAPP", PIP_ZIPAPP)
    zipapp = scratch / "pip.pyz"
    try:
        with urllib.request.urlopen(address, timeout=60) as download:
            zipapp.write_bytes(download.read())
    except OSError as error:
        sys.exit(
            f"This Python has no pip, and {address} could not be fetched ({error}). Install pip "
            "(on Debian or Ubuntu: apt install python3-pip), or name a copy in PIP_ZIPAPP."
        )
    return [sys.executable, str(zipapp)]
