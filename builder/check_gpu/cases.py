"""What is run, and what must come of it.

Models are folders on the volume, which is also the working folder. `models.py` writes them.
"""

from dataclasses import dataclass, field
from typing import Any

from builder.check_gpu.driver import (
    ADA,
    ADA_48,
    BLACKWELL,
    COMPAT_VERSION,
    HOPPER,
    HOST_VERSION,
    MIG_48,
    Gpu,
)

# What the official image sets, none of which may cost the fork.
IMAGE_VARIABLES = {
    "VLLM_ENABLE_CUDA_COMPATIBILITY": "0",
    "VLLM_CUDA_COMPATIBILITY_PATH": "/usr/local/cuda/compat",
    "VLLM_USAGE_SOURCE": "production-docker-image",
}
USUAL = {
    "start": "fork",
    "driver": HOST_VERSION,
    "gpus": 1,
    "dtype": "bfloat16",
    "attention": ["FLASH_ATTN"],
    "sparse": False,
    "structured": ["guidance", "xgrammar"],
    "draft": None,
    "fused_allreduce": False,
    "load_strategy": "prefetch",
    "load_format": "auto",
    "graph_mode": "FULL_AND_PIECEWISE",
}
# What each STARTUP_PROFILE sets. "graphs" is how many CUDA graphs there are, and the largest.
BALANCED = {"graphs": [23, 512], "compiles": True}
FAST = {"graphs": [10, 512], "load_format": "runai_streamer", "load_strategy": None}
THROUGHPUT = {"graphs": [51, 512], "compiles": True}
DECODE_GRAPHS = {"graph_mode": "FULL_DECODE_ONLY", "compiles": False}
EAGER = {"graph_mode": "NONE", "graphs": [0, 0], "compiles": False}

QUEUE = {"RUNPOD_WEBHOOK_GET_JOB": "unused"}  # A serverless worker's mark. No job is taken.
SIZED = {"SAFETENSORS_LOAD_STRATEGY": "lazy"}  # Or the hole in the file would be read ahead.
HYBRID = {"attention": ["FLASH_ATTN", "GDN_ATTN"], "load_strategy": "lazy"}
HYBRID |= {"start": "spawn"}  # The model's class imports FlashInfer, which opens CUDA.
# A sequence of these hybrids takes three blocks of state, and at least one for attention.
FITTED = range(3, 9)


@dataclass(frozen=True)
class Start:
    """`handler.py`, run until the probe reports or the start is refused."""

    model: str
    gpu: Gpu
    count: int
    variables: dict[str, str] = field(default_factory=dict)
    decided: dict[str, Any] | None = field(default_factory=dict)
    """Where the probe's report differs from `USUAL`. None for a start that is refused."""
    says: tuple[str, ...] = ()
    before_run: str = ""
    """Code put at the top of handler.py."""
    image_only: tuple[str, ...] = ()
    """The decisions that are held only on the image's vLLM."""
    has_volume: bool = True
    tries: int = 1
    blocks_per_sequence: range | None = None
    """What vLLM's KV cache must have for each sequence of a full batch."""


@dataclass(frozen=True)
class Question:
    """`podllm check` on H100s. It gives the automatic GPU count, or refuses with these words."""

    model: str
    count: int
    answer: int | str
    variables: dict[str, str] = field(default_factory=dict)


STARTS = {
    "dense": Start(
        "dense", ADA, 1, decided=BALANCED | {"batch": 256}, says=("no serverless worker",)
    ),
    "moe": Start("moe", HOPPER, 8, decided={"gpus": 8, "fused_allreduce": True}),
    "awq": Start(
        "awq",
        ADA,
        8,
        QUEUE | {"STARTUP_PROFILE": "throughput"},
        THROUGHPUT | {"gpus": 4, "dtype": "float16", "load_strategy": None},
        says=("Only 4 of 8 GPUs",),
        has_volume=False,
    ),
    "fp8": Start(
        "fp8",
        BLACKWELL,
        2,
        {
            "STARTUP_PROFILE": "fast",  # Each of the next two wins over it.
            "MODEL_LOADER_EXTRA_CONFIG": '{"enable_multithread_load": true}',
            "CUDAGRAPH_CAPTURE_SIZES": "8,24,40",
        },
        {"gpus": 2, "attention": ["FLASHINFER"], "fused_allreduce": True, "load_strategy": None}
        | {"graphs": [3, 40]},
    ),
    "w4a16": Start(
        "w4a16",
        HOPPER,
        4,
        QUEUE | {"OPTIMIZATION_LEVEL": "2"},
        {"gpus": 2, "fused_allreduce": True, "compiles": True, "load_strategy": None},
        says=("Only 2 of 4 GPUs", "ENABLE_EXPERT_PARALLEL", "graphs to OPTIMIZATION_LEVEL"),
        has_volume=False,
    ),
    "vision": Start(
        "vision",
        BLACKWELL,
        1,
        QUEUE | {"MODEL_BASE_PATH": "/dev/shm"},  # Like a volume, it is a writable mount.
        {"attention": ["FLASHINFER"], "compiles": True, "load_strategy": None},
        says=("because /dev/shm keeps the result",),
        has_volume=False,
    ),
    "hybrid-24": Start("hybrid-9b", ADA, 1, SIZED, HYBRID, blocks_per_sequence=FITTED),
    "hybrid-48": Start(
        "hybrid-27b-fp8",
        ADA_48,
        1,
        SIZED | QUEUE,
        HYBRID | DECODE_GRAPHS,
        has_volume=False,
        blocks_per_sequence=FITTED,
    ),
    "hybrid-80": Start("hybrid-27b", HOPPER, 1, SIZED, HYBRID, blocks_per_sequence=FITTED),
    "mig": Start(
        "hybrid-27b-fp8",
        MIG_48,
        1,
        SIZED,
        HYBRID | EAGER,
        says=("because this GPU is a MIG slice",),
        blocks_per_sequence=FITTED,
    ),
    # The weights are far larger than their file, so only vLLM's refusal tells what fits.
    "hybrid-refused": Start(
        "hybrid-unsized",
        ADA,
        1,
        SIZED | {"STAND_IN_STEP_BYTES": "1000000"},
        HYBRID,
        says=("exceeds available Mamba cache blocks", "starts again with MAX_NUM_SEQS="),
        tries=2,
        blocks_per_sequence=range(2, 3),
    ),
    "no-volume": Start(
        "dense-sized",
        ADA_48,
        1,
        SIZED | {"LOAD_BALANCER": "true"},
        EAGER | {"load_strategy": "lazy"},
        says=("neither compiles nor captures CUDA graphs, because no volume",),
        has_volume=False,
    ),
    "out-of-memory": Start(
        "moe",
        HOPPER,
        1,
        QUEUE | {"PODLLM_ALWAYS_ON": "true", "STAND_IN_STEP_BYTES": "3000000"},
        EAGER | {"batch": 64, "step_tokens": 2048, "load_strategy": None},
        says=("that are always on", "MAX_NUM_SEQS=64 MAX_NUM_BATCHED_TOKENS=2048 ENFORCE_EAGER"),
        has_volume=False,
        tries=2,
    ),
    "occupied": Start(
        "dense",
        ADA,
        1,
        {"STAND_IN_TAKEN_MIB": "10000"},
        None,
        says=("Something else is using this memory",),
        tries=2,
    ),
    "decode-graphs": Start(
        "dense",
        ADA,
        1,
        QUEUE,
        DECODE_GRAPHS | {"load_strategy": None, "graphs": [9, 256]},
        says=("a few decode graphs and does not compile, because no volume",),
        has_volume=False,
    ),
    "speculators": Start("speculators", HOPPER, 1, decided={"draft": ["eagle3", 3]}),
    "sparse": Start(
        "dense",
        HOPPER,
        1,
        {"USE_MINFERENCE": "true", "MINFERENCE_MIN_TOKENS": "1024", "STARTUP_PROFILE": "fast"},
        FAST | {"sparse": True, "batch": 1024},
    ),
    "mistral-compat": Start(
        "mistral",
        HOPPER,
        1,
        {"VLLM_ENABLE_CUDA_COMPATIBILITY": "yes", "VLLM_CUDA_COMPATIBILITY_PATH": "{compat}"},
        {"start": "spawn", "driver": COMPAT_VERSION},
        says=("because VLLM_ENABLE_CUDA_COMPATIBILITY",),
    ),
    "guardrail": Start(
        "dense",
        ADA,
        1,
        decided={"start": "spawn"},
        says=("because CUDA was opened before podllm.run()",),
        before_run="import torch; torch.cuda.is_available()",
    ),
    "no-gpu": Start("dense", ADA, 0, decided=None, says=("vLLM finds no usable GPU",), tries=0),
}

QUESTIONS = [
    Question("dense", 3, 2),
    Question("w4a16", 4, 4, {"ENABLE_EXPERT_PARALLEL": "true"}),
    Question("w4a16", 4, "768 holds 6 groups of 128", {"NUM_GPU_SHARD": "4"}),
    Question("awq", 8, "13824 holds 108 groups of 128", {"NUM_GPU_SHARD": "8"}),
    Question("vision", 8, "does not divide this model's 28 attention", {"NUM_GPU_SHARD": "8"}),
    Question("mlx", 1, "has MLX weights"),
    Question("dense", 1, 1, {"LORA_MODULES": "fits=./adapter"}),
    Question("awq", 1, "is for another model", {"LORA_MODULES": "narrow=./adapter"}),
    Question("dense", 1, "DoRA", {"LORA_MODULES": "dora=./dora"}),
]
