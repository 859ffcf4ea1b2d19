"""The endpoint that is wanted, as the body of RunPod's create request."""

import json
from collections.abc import Mapping

from podllm.client.lookup import is_load_balancer
from podllm.client.management import Json
from podllm.config import Settings
from podllm.config.settings import ALWAYS_ON, FIXED_CONCURRENCY
from podllm.deploy import stock_image
from podllm.deploy.choices import Choices
from podllm.errors import InvalidRequest
from podllm.fields.values import read_list

MAX_WORKERS = 2
IDLE_SECONDS = 60
JOB_SECONDS = 600
QUEUE_DELAY_SECONDS = 4.0
_DISK_GB = 20
"""Besides the weights: podllm, and the compile caches."""
_UNSIZED_DISK_GB = 100
_SLOW_BYTES_A_SECOND = 100e6
FLASHBOOT = {"on": "FLASHBOOT", "off": "OFF", "priority": "PRIORITY_FLASHBOOT"}
FLASHBOOT_WORDS = {mode: word for word, mode in FLASHBOOT.items()}
_GPU_KEYS = ("pools", "count")


def build_request(
    choices: Choices,
    existing: Json,
    env: Mapping[str, str],
    settings: Settings,
    sequences: int | None = None,
) -> Json:
    """Build the request's body, with the GPUs and the disk that it has. A new one has none yet.

    A worker is full with so many `sequences`.
    """
    kept = {} if choices.from_file else existing  # What a file leaves out has its default.
    balanced = _is_load_balancer(choices, existing, settings)
    sequences = settings.max_concurrency or sequences or FIXED_CONCURRENCY
    scaling = _scaling(choices, kept, balanced, sequences)
    volumes = kept.get("networkVolumes", [])
    if choices.volume is not None:
        volumes = read_list(choices.volume) if choices.volume != "none" else []
    timeout = choices.job_timeout and choices.job_timeout * 1000
    # Where a file names no image, a tested one stays, as it may have been taken for a reason.
    tested = {"image": existing["image"]} if stock_image.is_stock(existing.get("image")) else {}
    container = _container(choices, kept or tested)
    gpu = {key: value for key, value in (existing.get("gpu") or {}).items() if key in _GPU_KEYS}
    if any(value != (existing.get(key) or "") for key, value in container.items()):
        gpu |= _cuda_rule(container["image"], existing)
    body = {
        "name": existing.get("name", choices.name),
        "type": "LOAD_BALANCER" if balanced else "QUEUE",
        **container,
        "env": {name: value for name, value in env.items() if name != "LOAD_BALANCER"},
        "disk": choices.disk or existing.get("disk"),
        "gpu": gpu,
        "workers": _workers(choices, kept, balanced or scaling["type"] == "QUEUE_DELAY"),
        "scaling": scaling,
        "timeout": timeout or kept.get("timeout") or JOB_SECONDS * 1000,
        "flashboot": _flashboot(choices, kept),
        "networkVolumes": volumes,
    }
    if choices.registry or existing.get("registry"):
        body["registry"] = choices.registry or kept.get("registry")
    if balanced:
        port = env.get("PORT", "80")
        body["env"] = {"PORT": port, "PORT_HEALTH": port, **env, "LOAD_BALANCER": "true"}
        ports = dict.fromkeys((port, body["env"]["PORT_HEALTH"]))
        body["ports"] = [f"{port}/http" for port in ports]
    body["env"].pop(ALWAYS_ON, None)
    if body["workers"]["min"]:
        body["env"][ALWAYS_ON] = "true"
    return body


def _is_load_balancer(choices: Choices, existing: Json, settings: Settings) -> bool:
    wanted = choices.load_balancer
    if wanted is None and "load_balancer" in settings.model_fields_set:
        wanted = settings.load_balancer
    if choices.from_file:
        wanted = bool(wanted)
    if existing and wanted not in (None, is_load_balancer(existing)):
        raise InvalidRequest(
            f"RunPod cannot change the type of {existing['name']} between queue and load balancer. "
            "Delete it first, or choose another --name."
        )
    return bool(wanted) or is_load_balancer(existing)


def _container(choices: Choices, existing: Json) -> Json:
    """Choose the image and its start command. Given one of the two, keep the other if it fits."""
    old_image, args = existing.get("image") or "", existing.get("args") or ""
    stock, old = stock_image.repository(stock_image.IMAGE), stock_image.repository(old_image)
    image = choices.image or old_image
    if choices.package and choices.package != "none":
        entrypoint, *arguments = stock_image.start_command(choices.package)
        if not (choices.image or old == stock or stock_image.package_in(args)):
            image = stock_image.IMAGE
        # In this form `args` replaces the image's entrypoint, which a plain string only follows.
        args = json.dumps({"entrypoint": [entrypoint], "cmd": arguments})
    elif choices.package or stock_image.repository(image) not in (old, stock):
        args = ""  # It would take the place of that image's own handler.
    lacks_podllm = stock_image.repository(image) == stock and not stock_image.package_in(args)
    if not image or (lacks_podllm and (choices.image or choices.package)):
        raise InvalidRequest(
            "Give --package (the URL of podllm's wheel or git repository, which is installed onto "
            "vLLM's stock image) or --image (one that was built from podllm's Dockerfile)."
        )
    return {"image": image, "args": args}


def start_seconds(weights_bytes: int | None, settings: Settings) -> int:
    """RunPod's limit on a start: so long that podllm's own comes first, which tells the cause."""
    return round(settings.startup_timeout + (weights_bytes or 0) / _SLOW_BYTES_A_SECOND) + 60


def disk_gb(weights_bytes: int | None, has_volume: bool) -> int:
    if has_volume:
        return _DISK_GB
    return _UNSIZED_DISK_GB if weights_bytes is None else _DISK_GB + round(weights_bytes / 0.9e9)


def _flashboot(choices: Choices, existing: Json) -> str:
    if choices.flashboot is None:
        return str(existing.get("flashboot", FLASHBOOT["on"]))
    if choices.flashboot.lower() not in FLASHBOOT:
        raise InvalidRequest(f"--flashboot must be on, off or priority, got {choices.flashboot!r}.")
    return FLASHBOOT[choices.flashboot.lower()]


def _cuda_rule(new_image: str, existing: Json) -> Json:
    """Keep hosts with too old a CUDA out. An endpoint's own rule yields only to a stock image."""
    gpu, floor = existing.get("gpu") or {}, stock_image.min_cuda(new_image)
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


def _scaling(choices: Choices, existing: Json, balanced: bool, sequences: int) -> Json:
    if choices.queue_delay and (balanced or choices.requests_per_worker):
        other = "a load balancer, which has no queue" if balanced else "--requests-per-worker"
        raise InvalidRequest(f"--queue-delay cannot be used with {other}.")
    if existing and not (choices.queue_delay or choices.requests_per_worker):
        return dict(existing["scaling"])
    if balanced or choices.requests_per_worker:
        count = choices.requests_per_worker or max(sequences, choices.concurrency or 1)
        return {"type": "REQUEST_COUNT", "requestCount": count}
    return {"type": "QUEUE_DELAY", "queueDelay": choices.queue_delay or QUEUE_DELAY_SECONDS}


def _workers(choices: Choices, existing: Json, has_idle_timeout: bool) -> Json:
    before = existing.get("workers", {})
    fewest, most = choices.min_workers, choices.max_workers
    if fewest is None:
        fewest = 0 if most == 0 else before.get("min", 0)
    if most is None:
        most = max(before.get("max", MAX_WORKERS), fewest)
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
