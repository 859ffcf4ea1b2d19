"""The main process's handle on the endpoint. It starts no thread, since the engine will fork."""

import asyncio
import contextlib
import logging
import os
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Callable
from dataclasses import asdict
from pathlib import Path
from typing import Self

from podllm.config import Config
from podllm.endpoint.control import Command, Exposure, ServerConfig
from podllm.endpoint.process.address import Address, listen_on_path, listen_on_port, resolve
from podllm.endpoint.queue.limits import LOAD_BALANCER_LIMITS, OWNER_LIMITS, Limits
from podllm.errors import PodllmError, ServerError
from podllm.fields.values import read_list
from podllm.system.processes import socket_folder, spawn

log = logging.getLogger(__name__)

_STOP_SECONDS = 15


class Endpoint:
    """Runs the HTTP API and its queue in a child process for the length of a `with` block."""

    url: str
    queue_socket: str
    """Where the worker takes its jobs."""

    def __init__(self, address: Address, config: Config) -> None:
        self._address = address
        self._settings = config.settings
        self._media_hosts = media_hosts(config)

    def __enter__(self) -> Self:
        # The listeners are closed here once the child has them, or the engine would inherit them.
        with contextlib.ExitStack() as cleanup, contextlib.ExitStack() as listeners:
            public, health, exposure = self._listen(listeners, cleanup)
            if not (beside := self._address.socket_path):
                beside = f"{socket_folder()}/api"
                cleanup.callback(shutil.rmtree, Path(beside).parent, ignore_errors=True)
            self.queue_socket = f"{beside}.queue"
            worker = listeners.enter_context(listen_on_path(self.queue_socket))
            cleanup.callback(Path(self.queue_socket).unlink, missing_ok=True)
            limits = LOAD_BALANCER_LIMITS if self._settings.load_balancer else Limits()
            config = ServerConfig(
                public_fd=public.fileno(),
                worker_fd=worker.fileno(),
                health_fd=health.fileno() if health else None,
                health_path=self._address.health_path,
                host=self._address.host,
                exposure=exposure,
                limits=OWNER_LIMITS if exposure is Exposure.OWNER else limits,
                api_key=None if exposure is Exposure.OWNER else self._settings.podllm_api_key,
                allowed_origins=self._settings.allowed_origins or (),
                webhook_hosts=self._media_hosts,
                log_level=self._settings.log_level,
            )
            self._start_child(config)
            cleanup.callback(self._stop_child)
            self.url = url_of(public)
            log.info("Listening on %s", self.url)
            if health:
                log.info("The health check is at %s%s", url_of(health), config.health_path)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        if isinstance(error, PodllmError):
            self.set_failed(error)
        self._cleanup.close()

    def set_ready(self) -> None:
        self._send(Command.READY)

    def set_leaving(self) -> None:
        """Fail the health check, so that a load balancer sends no more while running jobs end."""
        self._send(Command.DRAINING)

    def set_failed(self, error: PodllmError) -> None:
        """Fail the health check, and answer every open and later job with `error`."""
        self._send(Command.FAILED, error.text())

    @contextlib.asynccontextmanager
    async def sharing_metrics(self, metrics: Callable[[], str]) -> AsyncIterator[None]:
        """Add `metrics()` to `/metrics`. Should the child die meanwhile, stop the worker."""
        loop = asyncio.get_running_loop()
        child_died = False

        def answer() -> None:
            nonlocal child_died
            with contextlib.suppress(ConnectionError):
                if self._control.recv(1):
                    self._send(Command.METRICS, metrics())
                    return
            child_died = True
            loop.remove_reader(self._control.fileno())
            signal.raise_signal(signal.SIGTERM)

        loop.add_reader(self._control.fileno(), answer)
        self._send(Command.SHARING_METRICS, True)
        try:
            yield
        finally:
            self._send(Command.SHARING_METRICS, False)
            loop.remove_reader(self._control.fileno())
        if child_died:
            raise ServerError(f"The HTTP server's process ended with code {self._child.wait()}.")

    def _listen(
        self, listeners: contextlib.ExitStack, cleanup: contextlib.ExitStack
    ) -> tuple[socket.socket, socket.socket | None, Exposure]:
        address, settings = self._address, self._settings
        if address.socket_path:
            public = listeners.enter_context(listen_on_path(address.socket_path))
            cleanup.callback(Path(address.socket_path).unlink, missing_ok=True)
            return public, None, Exposure.OWNER

        ip = resolve(address.host)
        is_guarded = bool(settings.podllm_api_key or settings.load_balancer or address.no_auth)
        exposure = Exposure.of(ip, is_guarded=is_guarded)
        public = listeners.enter_context(
            listen_on_port(ip, address.port, or_free_port=address.or_free_port)
        )
        health = None
        if address.health_port is not None:
            health = listeners.enter_context(listen_on_port(ip, address.health_port))
        return public, health, exposure

    def _start_child(self, config: ServerConfig) -> None:
        self._control, theirs = socket.socketpair()
        handed = (theirs.fileno(), config.public_fd, config.worker_fd, config.health_fd)
        with theirs:
            self._child = spawn(
                ["-m", "podllm.endpoint.process.child"],
                [theirs.fileno(), asdict(config)],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                pass_fds=[fd for fd in handed if fd is not None],
            )

    def _stop_child(self) -> None:
        with contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_WR)  # Unlike a close, forked copies cannot delay it.
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._child.wait(_STOP_SECONDS)
        finally:
            self._child.kill()
            self._child.wait()
            self._control.close()

    def _send(self, command: Command, value: object = None) -> None:
        with contextlib.suppress(ConnectionError):
            self._control.sendall(command.line(value))


def media_hosts(config: Config) -> list[str]:
    return config.read("allowed_media_domains", read_list) or []


def url_of(listener: socket.socket) -> str:
    if listener.family == socket.AF_UNIX:
        return f"unix:{listener.getsockname()}"
    ip, port, *_ = listener.getsockname()
    return f"http://[{ip}]:{port}" if listener.family == socket.AF_INET6 else f"http://{ip}:{port}"
