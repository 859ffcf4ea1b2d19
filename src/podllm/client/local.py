"""An engine in a child process, behind the usual endpoint on a private socket."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import IO, Any, Self

import psutil

from podllm.client.connection import Connection
from podllm.client.target import Target
from podllm.config import with_options
from podllm.errors import PodllmError, ServerError, StartupError, read_error
from podllm.jobs.wrap import Wrap
from podllm.jobs.wrap.loading import WrapFile, pack
from podllm.system.processes import kill_all, socket_folder, spawn

CHILD_COMMAND: Sequence[str] = ("-m", "podllm.start.local_child")

_DEFAULTS = {"LOG_LEVEL": "WARNING", "OFFLINE_BATCHING": "true"}
# A .env may be a worker's too, whose limits would only hold this engine's one caller back.
_ALWAYS = {
    "MAX_CONCURRENCY": "auto",
    "MAX_RESULT_BYTES": str(2**40),
    "SHUTDOWN_GRACE": "0",
    "LOAD_BALANCER": "",
    "JOB_LOOP": "",
}
_FOR_WORKERS_ONLY = {"load_balancer", "job_loop", "on_startup_error"}
_FOR_WORKERS_ONLY |= {"podllm_api_key", "vllm_api_key", "api_key"}
_STOP_PATIENCE = 20


class LocalEngine:
    """Returns once the model is loaded. The engine ends with `close`, or with this process."""

    def __init__(
        self,
        options: Mapping[str, Any],
        environ: Mapping[str, str] | None = None,
        *,
        wrap: Wrap | WrapFile | str | None = None,
    ) -> None:
        """Start the child. `options` win over `environ`, and only they must all be known."""
        for name in options.keys() & _FOR_WORKERS_ONLY:
            raise StartupError(f"{name} applies to a deployed worker, not to a local one.", name)
        variables = with_options({**_DEFAULTS, **(environ or {}), **_ALWAYS}, options)
        self._wrap = None if wrap is None else pack(wrap)
        self._descendants: list[psutil.Process] = []
        self._folder = socket_folder()
        self.socket_path = os.path.join(self._folder, "api")
        self.paths: dict[str, str] = {}
        """Where the model, its tokenizer and its adapters were loaded from."""
        self._child: Future[psutil.Process] = Future()
        self._ready: Future[None] = Future()
        self._ended = threading.Event()
        self._cause: PodllmError | None = None
        threading.Thread(
            target=self._supervise, args=[variables], name="podllm", daemon=True
        ).start()
        try:
            self._ready.result()
        except BaseException:
            self._stop(signal.SIGKILL)
            raise

    def connect(self) -> Connection:
        target = Target("http://localhost", socket_path=self.socket_path, why_gone=self._why_gone)
        return Connection(target)

    def close(self) -> None:
        """Return once every process has ended, and so all GPU memory is free."""
        self._stop(signal.SIGTERM)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _why_gone(self) -> PodllmError | None:
        return self._cause and ServerError(self._cause.message)

    def _stop(self, first_signal: signal.Signals) -> None:
        if self._child.exception() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                child = self._child.result()
                self._descendants += child.children(recursive=True)
                child.send_signal(first_signal)
                try:
                    self._ended.wait(_STOP_PATIENCE)
                finally:
                    child.kill()
        self._ended.wait()

    def _supervise(self, variables: dict[str, str]) -> None:
        """Run the child to its end. This thread outlives it, since the kernel would kill it."""
        try:
            self._run(variables)
        except Exception as error:
            self._cause = StartupError(f"The local engine could not be started: {error}")
        finally:
            shutil.rmtree(self._folder, ignore_errors=True)
            for step in (self._child, self._ready):
                if not step.done():
                    step.set_exception(self._cause or StartupError("The start was interrupted."))
            self._ended.set()

    def _run(self, variables: dict[str, str]) -> None:
        child = spawn(
            [*CHILD_COMMAND, self.socket_path], [variables, self._wrap], stdout=subprocess.PIPE
        )
        self._child.set_result(psutil.Process(child.pid))
        listener = threading.Thread(target=self._listen, args=[child.stdout], daemon=True)
        listener.start()
        code = child.wait()
        kill_all(self._descendants)
        listener.join(_STOP_PATIENCE)
        killed = "The local engine was killed, which often means that memory ran out."
        ended = f"The local engine ended with exit code {code}. Its log is on standard error."
        kind = ServerError if self._ready.done() else StartupError
        self._cause = self._cause or kind(killed if code == -signal.SIGKILL else ended)

    def _listen(self, reports: IO[bytes]) -> None:
        with reports:
            for report in reports:
                if report.startswith(b"ready "):
                    self.paths = json.loads(report.removeprefix(b"ready "))
                    with contextlib.suppress(psutil.NoSuchProcess):
                        self._descendants += self._child.result().children(recursive=True)
                    self._ready.set_result(None)
                elif report.startswith(b'{"error"'):
                    self._cause = read_error(report)
