"""What the parent and its child tell each other: one JSON value a line, over a socket pair."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum, auto

from podllm.endpoint.queue.limits import Limits
from podllm.system.safe_fetch import HostRule

BACKLOG = 4096


class Exposure(StrEnum):
    """Who can connect."""

    OWNER = auto()
    LOOPBACK = auto()
    NETWORK = auto()


@dataclass(frozen=True)
class ServerConfig:
    """What the child serves, and to whom."""

    public_fd: int
    worker_fd: int
    health_fd: int | None
    health_path: str
    host: str
    exposure: Exposure
    limits: Limits
    api_key: str | None
    webhook_hosts: list[str]
    log_level: str
    allowed_origins: Sequence[str] = ()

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
