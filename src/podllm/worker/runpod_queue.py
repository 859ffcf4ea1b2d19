"""Where a queue is, and how a worker names itself to it."""

import platform
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Self

from podllm.errors import StartupError
from podllm.worker.heartbeat import Ping


@dataclass(frozen=True)
class RunPodQueue:
    """Where a queue is. In the two upload URLs, `$ID` stands for a job's id."""

    take_url: str
    stream_url: str
    result_url: str
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    ping: Ping | None = None
    socket_path: str | None = None

    @classmethod
    def from_env(cls, environ: Mapping[str, str]) -> Self | None:
        """Read the queue from RunPod's variables. Return None if they name none."""
        if not environ.get("RUNPOD_WEBHOOK_GET_JOB"):
            return None
        worker_id = environ.get("RUNPOD_POD_ID") or str(uuid.uuid4())

        def url(name: str, placeholder: str = "$RUNPOD_POD_ID") -> str:
            if not environ.get(name, "").startswith(("http://", "https://")):
                raise StartupError(f"To take jobs from a queue, {name} must be an http(s) URL.")
            return environ[name].replace(placeholder, worker_id)

        key, sdk_version = environ.get("RUNPOD_AI_API_KEY", ""), version("runpod")
        ping = None
        if key and environ.get("RUNPOD_POD_ID") and environ.get("RUNPOD_WEBHOOK_PING"):
            ping = Ping(url("RUNPOD_WEBHOOK_PING"), key, _ping_seconds(environ), sdk_version)
        return cls(
            take_url=url("RUNPOD_WEBHOOK_GET_JOB", "$ID"),
            stream_url=url("RUNPOD_WEBHOOK_POST_STREAM"),
            result_url=url("RUNPOD_WEBHOOK_POST_OUTPUT"),
            headers={
                "Content-Type": "application/json",
                "Authorization": key,
                "User-Agent": _user_agent(sdk_version, environ.get("RUNPOD_UA_INTEGRATION")),
                "Accept-Encoding": "gzip, deflate",
            },
            ping=ping,
        )

    @classmethod
    def local(cls, socket_path: str) -> Self:
        """The queue of podllm's own endpoint."""
        return cls(
            take_url="http://localhost/job-take/local",
            stream_url="http://localhost/job-stream/local/$ID",
            result_url="http://localhost/job-done/local/$ID",
            socket_path=socket_path,
        )


def _ping_seconds(environ: Mapping[str, str]) -> float:
    given = environ.get("RUNPOD_PING_INTERVAL", "").strip() or "10000"
    if not given.isdecimal() or int(given) == 0:
        raise StartupError(f"RUNPOD_PING_INTERVAL must be milliseconds above 0, got {given!r}.")
    return int(given) / 1000


def _user_agent(sdk_version: str, integration: str | None) -> str:
    """The SDK's User-Agent. Importing the SDK to get it would add a second to every cold start."""
    system = f"{platform.system()} {platform.release()}; {platform.machine()}"
    agent = (
        f"RunPod-Python-SDK/{sdk_version} ({system}) Language/Python {platform.python_version()}"
    )
    return f"{agent} Integration/{integration}" if integration else agent
