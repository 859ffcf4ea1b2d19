"""How many GPUs to use, and whether the host suits that. Nothing here opens CUDA."""

import os
import shutil
from functools import partial
from typing import Any

from rich import filesize
from vllm import platforms

from podllm.config import Findings
from podllm.engine.options import EngineOptions
from podllm.models.splits import automatic_split, why_not_split

SHARED_MEMORY = "/dev/shm"
_ENOUGH_SHARED_MEMORY = 1 << 30
_RUNPOD_START_LIMIT = 420
_SLOW_BYTES_A_SECOND = 100e6
_SECONDS_TO_LOAD = 120


def visible_gpus() -> int:
    platform = platforms.current_platform
    return 0 if platform.is_cpu() else int(platform.device_count())


def fit_gpus(engine: EngineOptions, model: Any, gpus: int, *, here: bool) -> None:
    """Choose or check the tensor-parallel size. Without `here`, too few GPUs only warn."""
    args, source = engine.args, engine.source("tensor_parallel_size")
    gpus = min(gpus, len(args.device_ids)) if args.device_ids else gpus
    local_replicas = args.data_parallel_size_local or args.data_parallel_size
    others = args.pipeline_parallel_size * args.prefill_context_parallel_size * local_replicas
    heads = model.model_arch_config.total_num_attention_heads
    config = model.hf_config.to_dict() | model.hf_text_config.to_dict()
    shape = heads, model.get_total_num_kv_heads() or 1, config
    obstacle = partial(why_not_split, *shape, expert_parallel=args.enable_expert_parallel)
    best = automatic_split(*shape, gpus // others, expert_parallel=args.enable_expert_parallel)
    engine.default("tensor_parallel_size", best)

    size, used = args.tensor_parallel_size, args.tensor_parallel_size * others
    possible = ", ".join(str(one) for one in range(1, (heads or gpus) + 1) if not obstacle(one))
    if reason := obstacle(size):
        engine.findings.error(
            f"{source} is {size}, which {reason}. Use one of {possible}, or unset it."
        )
    elif 0 < gpus < used:
        (engine.findings.error if here else engine.findings.warn)(
            f"{source}={size} and the other parallel sizes need {used} GPUs, and this machine has "
            f"{gpus}. Give each worker more GPUs, or lower it."
        )
    elif used < gpus:
        reason = obstacle(gpus // others)
        engine.findings.warn(
            f"Only {used} of {gpus} GPUs will be used. Rent fewer, or set {source} (this model "
            f"allows {possible}) or PIPELINE_PARALLEL_SIZE to use them all."
            + (f" A size of {gpus // others} {reason}." if reason else "")
        )
    if used > 1 and os.path.isdir(SHARED_MEMORY):
        room = shutil.disk_usage(SHARED_MEMORY).total
        if room < _ENOUGH_SHARED_MEMORY:
            engine.findings.warn(
                f"{SHARED_MEMORY} holds only {filesize.decimal(room)}, and {source}={size} makes "
                "processes talk through it. If the start fails, use docker run --shm-size=8g."
            )


def check_download_time(size: int, findings: Findings) -> None:
    given = os.environ.get("RUNPOD_INIT_TIMEOUT", "").strip()
    limit = int(given) if given.isdecimal() else _RUNPOD_START_LIMIT
    needed = round(size / _SLOW_BYTES_A_SECOND) + _SECONDS_TO_LOAD
    if size and needed > limit:
        findings.warn(
            f"Downloading {filesize.decimal(size)} may outlast RunPod's start-up limit of "
            f"{limit} s. Set RUNPOD_INIT_TIMEOUT={needed}, or put the model in RunPod's cache, "
            "on a volume or in the image."
        )
