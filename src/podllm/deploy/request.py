"""The endpoint that is wanted, as the body of RunPod's create request."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field

from podllm.client.lookup import is_load_balancer
from podllm.client.management import Json
from podllm.config import Settings
from podllm.config.settings import FIXED_CONCURRENCY
from podllm.deploy import stock_image
from podllm.deploy.variables import is_setting
from podllm.errors import InvalidRequest

MAX_WORKERS = 2
IDLE_SECONDS = 60
JOB_SECONDS = 600
QUEUE_DELAY_SECONDS = 4.0
_DISK_GB = 20
"""Besides the weights: podllm, and the compile caches."""
_UNSIZED_DISK_GB = 100
_SLOW_BYTES_A_SECOND = 100e6
FLASHBOOT = {"on": "FLASHBOOT", "off": "OFF", "priority": "PRIORITY_FLASHBOOT"}


@dataclass(frozen=True)
class Choices:
    """The command line. None keeps what an existing endpoint has, or else takes the default."""

    name: str
    model: str | None = None
    image: str | None = None
    package: str | None = None
    registry: str | None = None
    gpu: str | None = None
    gpus: int | None = None
    context: int | None = None
    concurrency: int | None = None
    load_balancer: bool | None = None
    volume: str | None = None
    disk: int | None = None
    flashboot: str | None = None
    min_workers: int | None = None
    max_workers: int | None = None
    idle_timeout: int | None = None
    job_timeout: int | None = None
    queue_delay: float | None = None
    requests_per_worker: int | None = None
    env: Mapping[str, str] = field(default_factory=dict)


def build_request(
    choices: Choices,
    existing: Json,
    *,
    sent: Mapping[str, str],
    settings: Settings,
    gpu: Json,
    weights_bytes: int | None,
) -> Json:
    """Build the request's body. `existing` is empty for a new endpoint."""
    balanced = _is_load_balancer(choices, existing, settings)
    scaling = _scaling(choices, existing, settings, balanced)
    volumes = existing.get("networkVolumes", [])
    if choices.volume is not None:
        volumes = [choices.volume] if choices.volume not in ("", "none") else []
    env = _env(choices, existing, sent, balanced)
    # Long enough that podllm's own limit comes first, which tells the cause.
    start = settings.startup_timeout + (weights_bytes or 0) / _SLOW_BYTES_A_SECOND
    env.setdefault("RUNPOD_INIT_TIMEOUT", str(round(start) + 60))
    timeout = choices.job_timeout and choices.job_timeout * 1000
    container = _container(choices, existing)
    body = {
        "name": existing.get("name", choices.name),
        "type": "LOAD_BALANCER" if balanced else "QUEUE",
        **container,
        "env": dict(sorted(env.items())),
        "disk": choices.disk or max(existing.get("disk", 0), _disk(weights_bytes, bool(volumes))),
        "gpu": gpu | _cuda_rule(container.get("image"), existing),
        "workers": _workers(choices, existing, balanced or scaling["type"] == "QUEUE_DELAY"),
        "scaling": scaling,
        "timeout": timeout or existing.get("timeout") or JOB_SECONDS * 1000,
        "flashboot": _flashboot(choices, existing),
        "networkVolumes": volumes,
    }
    if balanced:
        ports = dict.fromkeys((env["PORT"], env["PORT_HEALTH"]))
        body["ports"] = [f"{port}/http" for port in ports]
    return body


def _is_load_balancer(choices: Choices, existing: Json, settings: Settings) -> bool:
    wanted = choices.load_balancer
    if wanted is None and "load_balancer" in settings.model_fields_set:
        wanted = settings.load_balancer
    if existing and wanted not in (None, is_load_balancer(existing)):
        raise InvalidRequest(
            f"RunPod cannot change the type of {existing['name']} between queue and load balancer. "
            "Delete it first, or choose another --name."
        )
    return bool(wanted) or is_load_balancer(existing)


def _container(choices: Choices, existing: Json) -> Json:
    if choices.package:
        entrypoint, *arguments = stock_image.start_command(choices.package)
        # In this form `args` replaces the image's entrypoint, which a plain string only follows.
        command = json.dumps({"entrypoint": [entrypoint], "cmd": arguments})
        container = {"image": choices.image or stock_image.IMAGE, "args": command}
    elif choices.image:
        container = {"image": choices.image, "args": ""}
    elif existing:
        container = {}
    else:
        raise InvalidRequest(
            "Give --package (the URL of podllm's wheel or git repository, which is installed onto "
            "vLLM's stock image) or --image (one that was built from podllm's Dockerfile)."
        )
    return container | ({"registry": choices.registry} if choices.registry else {})


def _env(choices: Choices, existing: Json, sent: Mapping[str, str], balanced: bool) -> Json:
    """Replace the settings, and keep the endpoint's other variables unless --env empties them."""
    others = {**(existing.get("env") or {}), **choices.env}
    env = {name: value for name, value in others.items() if value and not is_setting(name)}
    env |= sent
    env.pop("LOAD_BALANCER", None)
    if balanced:
        port = env.get("PORT", "80")
        env = {"PORT": port, "PORT_HEALTH": port, **env, "LOAD_BALANCER": "true"}
    return env


def _disk(weights_bytes: int | None, has_volume: bool) -> int:
    if has_volume:
        return _DISK_GB
    return _UNSIZED_DISK_GB if weights_bytes is None else _DISK_GB + round(weights_bytes / 0.9e9)


def _flashboot(choices: Choices, existing: Json) -> str:
    if choices.flashboot is None:
        return str(existing.get("flashboot", FLASHBOOT["on"]))
    if choices.flashboot.lower() not in FLASHBOOT:
        raise InvalidRequest(f"--flashboot must be on, off or priority, got {choices.flashboot!r}.")
    return FLASHBOOT[choices.flashboot.lower()]


def _cuda_rule(new_image: str | None, existing: Json) -> Json:
    """Keep hosts with too old a CUDA out. An endpoint's own rule yields only to a stock image."""
    gpu, floor = existing.get("gpu") or {}, stock_image.min_cuda(new_image or existing.get("image"))
    lowest, allowed = gpu.get("minCudaVersion"), gpu.get("allowedCudaVersions")
    if (lowest or allowed) and not stock_image.is_stock(new_image):
        return {}
    if not allowed:
        return {"minCudaVersion": max(lowest or floor, floor, key=_version)}
    if usable := [version for version in allowed if _version(version) >= _version(floor)]:
        return {"allowedCudaVersions": usable}
    return {"allowedCudaVersions": [], "minCudaVersion": floor}  # RunPod refuses both at once.


def _version(text: str) -> list[int]:
    return [int(part) for part in text.split(".")]


def _scaling(choices: Choices, existing: Json, settings: Settings, balanced: bool) -> Json:
    if choices.queue_delay and (balanced or choices.requests_per_worker):
        other = "a load balancer, which has no queue" if balanced else "--requests-per-worker"
        raise InvalidRequest(f"--queue-delay cannot be used with {other}.")
    if existing and not (choices.queue_delay or choices.requests_per_worker):
        return dict(existing["scaling"])
    if balanced or choices.requests_per_worker:
        planned = max(choices.concurrency or 0, FIXED_CONCURRENCY)
        count = choices.requests_per_worker or settings.max_concurrency or planned
        return {"type": "REQUEST_COUNT", "requestCount": count}
    return {"type": "QUEUE_DELAY", "queueDelay": choices.queue_delay or QUEUE_DELAY_SECONDS}


def _workers(choices: Choices, existing: Json, has_idle_timeout: bool) -> Json:
    before = existing.get("workers", {})
    fewest = before.get("min", 0) if choices.min_workers is None else choices.min_workers
    # RunPod lowers an unused endpoint's maximum to 0, at which it would never answer.
    most = choices.max_workers or max(before.get("max") or MAX_WORKERS, fewest)
    if fewest > most:
        raise InvalidRequest(f"--max-workers ({most}) must be at least --min-workers ({fewest}).")
    if has_idle_timeout:
        idle = choices.idle_timeout or before.get("idleTimeout", IDLE_SECONDS)
        return {"min": fewest, "max": most, "idleTimeout": idle}
    if choices.idle_timeout:
        raise InvalidRequest(
            "RunPod refuses --idle-timeout on a queue that scales by requests per worker. "
            "Leave it out, or scale by --queue-delay."
        )
    return {"min": fewest, "max": most}
