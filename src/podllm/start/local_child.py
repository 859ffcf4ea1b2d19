"""The process behind a local Generator; `podllm.client.local` is the other side.

It is given its variables, any wrap, and a socket's path. It writes lines to standard output:
`ready` with the model's paths, and the error that ended it.
"""

import json
import logging
import os
import sys

from podllm.config import Config
from podllm.endpoint import Address
from podllm.errors import PodllmError
from podllm.jobs.wrap.loading import unpack
from podllm.start import boot
from podllm.system.processes import read_payload


def main() -> None:
    (variables, packed_wrap), socket_path = read_payload(), sys.argv[1]
    config = Config(variables)
    for name, value in private_channels(config, os.path.dirname(socket_path)).items():
        os.environ.setdefault(name, value)
    if config.settings.log_level == "WARNING":
        # Someone is waiting for this start, so a download shows its progress.
        logging.getLogger("podllm.engine.start.prepare").setLevel(logging.INFO)
    # Whatever else is printed goes to standard error, and so stays out of the caller's output.
    with open(os.dup(1), "w", buffering=1) as reports:
        os.dup2(2, 1)
        try:
            start = boot.Startup(config, unpack(packed_wrap) if packed_wrap else None)
            address = Address(socket_path=socket_path)

            def report_ready(_url: str) -> None:
                print("ready", json.dumps(start.engine.model.paths), file=reports)

            boot.serve_http(start, address, report_ready)
        except PodllmError as error:
            print(error.text(), file=reports)
            sys.exit(1)


def private_channels(config: Config, folder: str) -> dict[str, str]:
    """The variables that keep vLLM's sockets out of /tmp, and PyTorch's off the network."""
    channels = {"VLLM_RPC_BASE_PATH": folder}
    backends = map(config.text, ("distributed_executor_backend", "data_parallel_backend"))
    spans_machines = (
        "ray" in backends
        or config.text("nnodes") not in (None, "1")
        or config.text("data_parallel_address")
    )
    if not spans_machines:
        channels["VLLM_HOST_IP"] = "127.0.0.1"
        channels["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    return {name: value for name, value in channels.items() if name not in config.environ}


if __name__ == "__main__":
    main()
