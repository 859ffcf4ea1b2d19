"""Forks the pool's processes. The worker cannot: it has threads once the engine is up."""

import asyncio
import gc
import logging
import os
import pickle
import select
import shutil
import socket
import subprocess
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from vllm.tokenizers import cached_tokenizer_from_config

from podllm.engine.structured.backends import Backends
from podllm.engine.structured.budget import confine
from podllm.system.processes import Forked, read_payload, socket_folder, spawn

logger = logging.getLogger(__name__)

ADDRESS = "server"
"""In the server's folder. Each connection has a process for as long as it is open. It sends a
function for that to run and a budget, and is sent the `exit_code` last."""


class ForkServer:
    def __init__(self, config: Any, tokenizer: Any) -> None:
        self.folder = Path(socket_folder())
        self._config, self.backends = config, Backends(config, tokenizer)
        self._replacement: subprocess.Popen[bytes] | None = None
        with _listen(self.folder) as listener:
            self._first = Forked(partial(_serve_forked, self.backends, listener))

    async def ensure_running(self) -> None:
        """Replace a dead server by a new interpreter, and wait until that listens."""
        if not self._is_alive():
            logger.warning("The fork server for structured output has died. Starting another.")
            (self.folder / ADDRESS).unlink(missing_ok=True)
            (self.folder / "config").write_bytes(pickle.dumps(self._config))
            self._replacement = spawn(["-m", __name__], str(self.folder))
        while self._replacement and not (self.folder / ADDRESS).exists():
            await asyncio.sleep(0.1)
            if not self._is_alive():
                raise ChildProcessError("its fork server cannot be started")

    def close(self) -> None:
        with self._first:
            if self._replacement:
                self._replacement.kill()
                self._replacement.wait()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _is_alive(self) -> bool:
        if self._replacement:
            return self._replacement.poll() is None
        return self._first.process.is_alive()


def _listen(folder: Path) -> socket.socket:
    return socket.create_server(str(folder / ADDRESS), family=socket.AF_UNIX)


def _serve_forked(backends: Backends, listener: socket.socket) -> None:
    os.setsid()  # Signals go to a whole process group, and running jobs are owed their grace.
    wait([listener])  # A worker that gets no constraint never pays for the back ends.
    backends.warm_up()
    _serve(backends, listener)


def _serve(backends: Backends, listener: socket.socket) -> None:
    os.environ["VLLM_REGEX_COMPILATION_TIMEOUT_S"] = "0"  # It would count the time of a freeze.
    gc.freeze()  # Or a child's collector would copy every page.
    events, children = select.poll(), dict[int, tuple[Forked[None], socket.socket]]()
    events.register(listener, select.POLLIN)
    while True:
        if found := children.get(events.poll()[0][0]):
            child, client = found
            for watched in (client.fileno(), child.process.sentinel):
                events.unregister(watched)
                del children[watched]
            _end(child, client)
            continue
        client, _ = listener.accept()
        try:
            child = Forked(partial(_run, backends, client))
        except OSError:  # The host has no room for a process.
            client.close()
            continue
        for watched in (client.fileno(), child.process.sentinel):
            events.register(watched, select.POLLHUP)
            children[watched] = child, client


def _run(backends: Backends, client: socket.socket) -> None:
    connection = Connection(client.detach())
    function, budget = connection.recv()
    confine(budget.megabytes)
    function(backends, connection, budget)


def _end(child: Forked[None], client: socket.socket) -> None:
    with child:
        pass  # Leaving the block ends it.
    client.setblocking(False)
    with client, Connection(os.dup(client.fileno())) as connection:
        with suppress(OSError):
            connection.send({"exit_code": child.process.exitcode})
        client.shutdown(socket.SHUT_RDWR)  # Later children have inherited it.


if __name__ == "__main__":
    folder = Path(read_payload())
    config = pickle.loads((folder / "config").read_bytes())
    backends = Backends(config, cached_tokenizer_from_config(config.model_config))
    backends.warm_up()
    _serve(backends, _listen(folder))
