import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from huggingface_hub import hf_hub_download

from builder.check_image import workers
from builder.check_image.base import build_base
from builder.check_image.containers import Buildah, ContainerTool, Docker
from builder.tools import ROOT, get_uv, pins_file, run
from podllm.deploy.choices import Choices
from podllm.deploy.package import pinned
from podllm.deploy.stock_image import start_command
from podllm.system.signals import stop_as_ctrl_c
from tests.support.environment import STAY_LOCAL
from tests.support.git_host import GitHost, commit_all
from tests.support.hub import TOKEN, Hub
from tests.support.models import SMOL
from tests.support.process import Process
from tests.support.queue import Queue

BASE, IMAGE, CHANGED_IMAGE = (f"podllm-check-{name}" for name in ("base", "image", "changed"))
MODEL = "stand-in/private-model"
# In bfloat16, greedy text depends on what else is in the batch.
SETTINGS = {**STAY_LOCAL, "DTYPE": "float32", "MAX_MODEL_LEN": 512}
OWN_LOGIC = "# Added by the check, after the first build."
COMMAND_BEGINS = "The command begins"
INSTALL_SECONDS = 5


def ok(what: str) -> None:
    print(f"ok: {what}", flush=True)


def check_builds(tool: ContainerTool, hub: Hub, scratch: Path) -> None:
    context, secret = copy_of_checkout(scratch / "context"), scratch / "HF_TOKEN"
    secret.write_text(TOKEN)
    arguments = {"BASE_IMAGE": BASE, "MODEL_NAME": MODEL, **hub.environment}
    tool.build(IMAGE, context, arguments, secret)
    ok("the Dockerfile builds, and bakes in a private model")

    with (context / "handler.py").open("a") as handler:
        print(OWN_LOGIC, file=handler)
    tool.build(CHANGED_IMAGE, context, arguments, secret)
    before, after = tool.layers(IMAGE), tool.layers(CHANGED_IMAGE)
    assert before != after, "the changed handler.py did not reach the image"
    assert before[:-1] == after[:-1], f"more than the last layer was rebuilt: {before} {after}"
    ok("a change to handler.py rebuilds only the last layer")

    assert tool.holds(CHANGED_IMAGE, OWN_LOGIC), "the search does not see into the layers"
    assert not tool.holds(CHANGED_IMAGE, TOKEN), "the token is in the image"
    ok("the token is in no layer, and not in the history")


def check_baked_image(tool: ContainerTool, volume: Path) -> None:
    with Hub() as no_hub, Queue() as queue:
        no_hub.outage = 503
        offline = {**SETTINGS, **no_hub.environment, "HTTPS_PROXY": no_hub.url}
        with tool.running(IMAGE, offline | queue.environment, volume) as container:
            workers.answers_jobs(container, queue)
            ok("the image answers a native job, a streamed one and an OpenAI one")
            workers.finishes_its_job_and_leaves(tool, container, queue)
            ok("on SIGTERM it finishes its job, and exits with 0")
        assert any(volume.glob("podllm-cache/**/*.zip")), f"no cache was saved:\n{container.log}"

        balancer = offline | {"LOAD_BALANCER": "true", "PORT": 0}
        with tool.running(IMAGE, balancer, volume) as container:
            workers.serves_as_load_balancer(container)
            workers.leaves_cleanly(tool, container)
            ok("it serves as a load balancer, and exits with 0 on SIGTERM")
        assert "Restored the compile cache" in container.log, container.log
        ok("the second container got the first one's compile cache from the volume")
        assert not no_hub.requests, f"the baked image asked the hub for {no_hub.requests}"
        ok("neither asked the hub for anything")


def check_stock_image(tool: ContainerTool, hub: Hub, volume: Path, scratch: Path) -> None:
    variables = SETTINGS | {"MODEL_NAME": MODEL, "HF_TOKEN": TOKEN, **hub.environment}
    source = copy_of_checkout(scratch / "source")
    commit_all(source)
    with GitHost(source) as host, Queue() as queue:
        url = pinned(Choices(name="check", package=f"git+{host.url}"), {}).package
        with tool.running(BASE, variables | queue.environment, volume, timed(url)) as container:
            check_install(container, "a git commit")
            workers.answers_jobs(container, queue)
            workers.finishes_its_job_and_leaves(tool, container, queue)
    ok("the start command of podllm deploy makes a worker of the base image")

    balancer = variables | {"LOAD_BALANCER": "true", "PORT": 0}
    with (
        served_wheel(scratch / "wheel") as url,
        tool.running(BASE, balancer, volume, timed(url)) as container,
    ):
        check_install(container, "a wheel")
        workers.serves_as_load_balancer(container)
        workers.leaves_cleanly(tool, container)
    ok("it makes a load balancer of it too")


def timed(package: str | None) -> list[str]:
    """The start command, after a line that keeps the container tool's own time out of the count."""
    return ["sh", "-c", f'echo {COMMAND_BEGINS}; exec "$@"', "sh", *start_command(package or "")]


def check_install(container: Process, source: str) -> None:
    container.wait_for(COMMAND_BEGINS)
    began = time.monotonic()
    container.wait_for(r"podllm \S+ is starting")
    seconds = time.monotonic() - began
    changes = set(re.findall(r"(?m)^ ([-+~] \S+)$", container.log))
    pins = {f"+ {line.split()[0]}" for line in pins_file("gpu").read_text().splitlines()}
    assert changes, f"uv listed no package:\n{container.log}"
    assert changes <= pins, f"these are no additions at their pins: {changes - pins}"
    assert seconds <= INSTALL_SECONDS, f"the install took {seconds:.1f} s:\n{container.log}"
    ok(f"podllm runs from {source} after {seconds:.1f} s, with {len(changes)} packages added")


def copy_of_checkout(folder: Path) -> Path:
    return shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".git", ".venv", ".tools"))


@contextmanager
def served_wheel(folder: Path) -> Iterator[str]:
    run(get_uv(), "build", "--quiet", "--wheel", "--out-dir", folder)
    (wheel,) = folder.glob("*.whl")
    files = partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), files) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/{wheel.name}"
        finally:
            server.shutdown()


def model_files() -> dict[str, bytes]:
    names = ["config.json", "generation_config.json", "model.safetensors"]
    names += ["tokenizer.json", "tokenizer_config.json"]
    return {name: Path(hf_hub_download(SMOL, name)).read_bytes() for name in names}


def find_tool(storage: Path) -> ContainerTool:
    if os.geteuid() != 0 or not shutil.which("debootstrap"):
        sys.exit("This check needs root, and debootstrap: apt install debootstrap buildah")
    if shutil.which("buildah"):
        return Buildah(storage)
    if shutil.which("docker") and not subprocess.call(["docker", "version"]):
        return Docker()
    sys.exit("This check needs buildah, or Docker with a running engine: apt install buildah")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m builder.check_image")
    parser.add_argument(
        "--keep", type=Path, metavar="FOLDER", help="keep the base image here, for the next run"
    )
    keep = parser.parse_args().keep
    stop_as_ctrl_c()  # So that SIGTERM cleans up too.

    with ExitStack() as cleanup:
        scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="podllm-image-")))
        tool = find_tool(keep.resolve() if keep else scratch)
        cleanup.callback(tool.clean_up, [CHANGED_IMAGE, IMAGE, *([] if keep else [BASE])])
        hub = cleanup.enter_context(Hub())
        hub.publish(MODEL, model_files(), access="private")
        volume = scratch / "volume"
        volume.mkdir()

        if not (keep and tool.has(BASE)):
            build_base(tool, BASE)
        check_builds(tool, hub, scratch)
        check_baked_image(tool, volume)
        check_stock_image(tool, hub, volume, scratch)
    print("The image passed, on a stand-in base: Debian with vLLM's CPU build.")


if __name__ == "__main__":
    main()
