"""Where an endpoint listens."""

import errno
import ipaddress
import os
import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from podllm.endpoint.control import BACKLOG
from podllm.errors import StartupError
from podllm.fields.values import clean, means_unset


@dataclass(frozen=True)
class Address:
    host: str = "127.0.0.1"
    port: int = 8000
    or_free_port: bool = False
    """Take a free port where `port` is in use, instead of failing."""
    socket_path: str | None = None
    """A Unix socket in a `socket_folder`, in place of host and port. No limits apply to it."""
    no_auth: bool = False
    health_port: int | None = None
    """A second port that answers only the health check."""
    health_path: str = "/ping"

    @classmethod
    def for_load_balancer(cls, environ: Mapping[str, str]) -> Self:
        """The address that RunPod's load balancer calls. RunPod itself checks the caller's key."""
        port = _read_port(environ, "PORT", default=80)
        health_port = _read_port(environ, "PORT_HEALTH", default=port)
        health_path = _read(environ, "HEALTH_CHECK_PATH") or cls.health_path
        if not re.fullmatch(r"[\w/.~-]+", health_path, re.ASCII):
            raise StartupError(f"HEALTH_CHECK_PATH must be a path like /ping, got {health_path!r}.")
        return cls(
            host="0.0.0.0",
            port=port,
            no_auth=True,
            health_port=None if health_port == port else health_port,
            health_path="/" + health_path.removeprefix("/"),
        )


def _read(environ: Mapping[str, str], name: str) -> str:
    text = clean(environ.get(name, ""))
    return "" if means_unset(text) else text


def _read_port(environ: Mapping[str, str], name: str, default: int) -> int:
    text = _read(environ, name)
    if not text:
        return default
    if not (text.isdecimal() and int(text) <= 65535):
        raise StartupError(f"{name} must be a port number up to 65535, got {text!r}.")
    return int(text)


def resolve(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    """The one address to bind for `host`, IPv4 where there is a choice."""
    try:
        found = socket.getaddrinfo(
            host.strip("[]") or None, 0, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )
    except (OSError, UnicodeError) as error:
        raise StartupError(f"Cannot listen on the host {host!r}: {error}.") from None
    *_, (ip, *_) = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    return ipaddress.ip_address(ip)


def listen_on_port(
    ip: ipaddress.IPv4Address | ipaddress.IPv6Address, port: int, *, or_free_port: bool = False
) -> socket.socket:
    if not 0 <= port <= 65535:
        raise StartupError(f"The port must be between 0 and 65535, got {port}.")
    family = socket.AF_INET if ip.version == 4 else socket.AF_INET6
    try:
        return socket.create_server((str(ip), port), family=family, backlog=BACKLOG)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            if or_free_port:
                return listen_on_port(ip, 0)
            raise StartupError(
                f"Port {port} on {ip} is already in use. Stop what holds it, or choose another."
            ) from None
        cause = os.strerror(error.errno) if error.errno else error
        raise StartupError(f"Cannot listen on port {port} of {ip}: {cause}.") from None


def listen_on_path(path: str) -> socket.socket:
    try:
        return socket.create_server(path, family=socket.AF_UNIX, backlog=BACKLOG)
    except OSError as error:
        raise StartupError(f"Cannot listen on the socket {path}: {error}.") from None
