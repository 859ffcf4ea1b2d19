"""What the parent and its child tell each other: one JSON value a line, over a socket pair."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from ipaddress import IPv4Address, IPv6Address

from podllm.endpoint.queue.limits import Limits
from podllm.errors import StartupError
from podllm.system.safe_fetch import HostRule

BACKLOG = 4096


class Exposure(StrEnum):
    """Who can connect."""

    OWNER = auto()
    LOOPBACK = auto()
    NETWORK = auto()

    @classmethod
    def of(cls, ip: IPv4Address | IPv6Address, *, is_guarded: bool) -> "Exposure":
        """Refuse an open address unless something checks its callers."""
        if not (ip.is_loopback or is_guarded):
            raise StartupError(
                f"Anyone who can reach {ip} could use this endpoint. Set PODLLM_API_KEY, "
                "or pass --no-auth if something in front of it checks the callers."
            )
        return cls.LOOPBACK if ip.is_loopback else cls.NETWORK


@dataclass(frozen=True, kw_only=True)
class Access:
    """Who may call a server."""

    host: str
    exposure: Exposure
    api_key: str | None
    allowed_origins: Sequence[str] = ()


@dataclass(frozen=True)
class ServerConfig(Access):
    """What the child serves, and to whom."""

    public_fd: int
    worker_fd: int
    health_fd: int | None
    health_path: str
    limits: Limits
    webhook_hosts: list[str]
    log_level: str

    @property
    def webhook_rule(self) -> HostRule:
        return HostRule(self.webhook_hosts, allow_loopback=self.exposure is not Exposure.NETWORK)


class Command(StrEnum):
    """The parent's lines are `[command, value]`. It stops the child by closing its end."""

    READY = auto()
    FAILED = auto()
    DRAINING = auto()
    SHARING_METRICS = auto()
    METRICS = auto()
    """The answer to a byte from the child."""

    def line(self, value: object = None) -> bytes:
        return json.dumps([self, value]).encode() + b"\n"
