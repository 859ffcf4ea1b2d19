"""What `make run` does: start `podllm serve`, stream one answer from it, and keep serving."""

import json
import signal
import socket
import subprocess
import sys
import time
from urllib.request import ProxyHandler, build_opener, install_opener, urlopen

from stream_client import JobFailed, stream

from podllm import StartupError
from podllm.config import Findings, read_environment, read_options

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
USUAL_PORT = 8000
PROMPT = "Once upon a time"


def with_a_model(environ: dict[str, str]) -> dict[str, str]:
    named = read_options(environ, Findings()).text("model")
    return environ if named else {**environ, "MODEL_NAME": SMALL_MODEL}


def choose_port() -> int:
    try:
        probe = socket.create_server(("127.0.0.1", USUAL_PORT))
    except OSError:
        probe = socket.create_server(("127.0.0.1", 0))
    with probe:
        return int(probe.getsockname()[1])


def is_ready(url: str) -> bool:
    try:
        with urlopen(f"{url}/ping", timeout=10) as response:
            return bool(response.status == 200)
    except OSError:
        return False


def show_around(url: str, key: str | None) -> None:
    print(f"\n{PROMPT}", end="", flush=True)
    try:
        for piece in stream(url, key or "", PROMPT):
            print(piece, end="", flush=True)
    except (JobFailed, OSError) as error:
        print(f"\nThe job failed: {error}", end="")
    job = json.dumps({"input": {"prompt": "The capital of France is", "max_tokens": 8}})
    header = ' -H "Authorization: Bearer $PODLLM_API_KEY"' if key else ""
    print(
        f"\n\nTry it from another terminal:\n\n  curl {url}/runsync{header} -d '{job}'\n\n"
        f"The API is described at {url}/docs. Ctrl-C stops the endpoint.\n",
        flush=True,
    )


def main() -> int:
    environ = with_a_model(read_environment())
    key = read_options(environ, Findings()).text("podllm_api_key")
    port = choose_port()
    url = f"http://127.0.0.1:{port}"
    install_opener(build_opener(ProxyHandler({})))  # A proxy could not reach this machine's port.
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    command = [sys.executable, "-m", "podllm", "serve", "--port", str(port)]
    server = subprocess.Popen(command, env=environ)
    try:
        while server.poll() is None and not is_ready(url):
            time.sleep(0.2)
        if server.poll() is None:
            show_around(url, key)
        return server.wait()
    except KeyboardInterrupt:
        return 0
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # A second Ctrl-C is the server's to act on.
        server.terminate()
        server.wait()


if __name__ == "__main__":
    try:
        sys.exit(main())
    except StartupError as error:
        sys.exit(error.message)
