"""`make check-package`: installs podllm outside the checkout, as users do, and runs it there."""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from builder.tools import ROOT, get_uv, run
from tests.support.environment import STAY_LOCAL
from tests.support.models import SMOL

_IMPORT_WITHOUT_ENGINE = """
from importlib.util import find_spec
from podllm import Generator
assert not find_spec("vllm") and not find_spec("torch"), "the base install brought an engine"
"""


def new_environment(folder: Path) -> Path:
    """Return the `bin` of a new environment that has only pip."""
    run(get_uv(), "venv", "--quiet", "--seed", "--python", sys.executable, folder)
    return folder / "bin"


@contextmanager
def serving(podllm: Path, folder: Path) -> Iterator[str]:
    command = [str(podllm), "serve", "--port", "0"]
    with subprocess.Popen(
        command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as server:
        try:
            log = ""
            for line in server.stdout or []:
                log += line
                if ready := re.search(r"Listening on (http://\S+).*Ready in", log, re.DOTALL):
                    break
            else:
                sys.exit(f"podllm serve ended:\n{log}")
            yield ready[1]
        finally:
            server.terminate()
            server.communicate()


def install_with_engine(source: str, folder: Path) -> None:
    options = ["--python", new_environment(folder) / "python", "--quiet", "--compile-bytecode"]
    options += ["--overrides", ROOT / "builder" / "overrides.txt"]
    run(get_uv(), "pip", "install", *options, f"podllm[cpu] @ {source}", cwd=folder)


def check_commands(folder: Path, client_python: Path) -> None:
    podllm = folder / "bin" / "podllm"
    with serving(podllm, folder) as url:
        run(client_python, "-m", "podllm.deploy.smoke", url, cwd=folder)

    prompts = ["The capital of France is", "One, two,"]
    (folder / "rows.txt").write_text("\n".join(prompts))
    run(podllm, "batch", "rows.txt", "--output", "answers.json", "--max-tokens", 4, cwd=folder)
    answers = json.loads((folder / "answers.json").read_text())
    if [row["input"] for row in answers if row["usage"]["output"]] != prompts:
        sys.exit(f"podllm batch did not answer every row: {answers}")


def main(scratch: Path) -> None:
    os.environ.update(STAY_LOCAL, MODEL_NAME=SMOL, MAX_MODEL_LEN="2048")
    run(get_uv(), "build", "--quiet", "--out-dir", scratch)
    (wheel,) = scratch.glob("*.whl")

    python = new_environment(scratch / "base") / "python"
    pip_install = [python, "-m", "pip", "install", "--quiet"]
    run(*pip_install, wheel, cwd=scratch)
    run(python, "-c", _IMPORT_WITHOUT_ENGINE, cwd=scratch)
    print("ok: the base install imports Generator, and has no vLLM", flush=True)

    plan = scratch / "plan.json"
    run(*pip_install, "--dry-run", "--ignore-installed", "--report", plan, f"{wheel}[gpu]")
    packages = [package["metadata"] for package in json.loads(plan.read_text())["install"]]
    chosen = {package["name"]: package["version"] for package in packages}
    versions = f"vLLM {chosen['vllm']} and RunPod SDK {chosen['runpod']}"
    print(f"ok: plain pip resolves the gpu extra, to {versions}", flush=True)

    for name, source in {"wheel": wheel.as_uri(), "git": f"git+{ROOT.as_uri()}"}.items():
        install_with_engine(source, scratch / name)
        check_commands(scratch / name, python)
        print(f"ok: podllm serve and podllm batch run from {source}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
