"""Turns the cause of a failed start into an error that says whose it is to fix."""

import re

from podllm.errors import HostError, StartupError

# On a MIG slice, torch reports it as a failed assertion about NVML.
OUT_OF_MEMORY = (
    r"out.?of.?memory|alloc_failed|can't allocate memory|nvml_success == .*CachingAllocator"
    r"|no available memory|kv cache is needed|cannot auto-fit"
)
TOO_FEW_STATE_BLOCKS = r"exceeds available Mamba cache blocks \((\d+)\)"

# Words of a cause, whether the fault is the host's, and what to do. The first that matches holds.
_KNOWN_CAUSES: list[tuple[str, type[StartupError], str]] = [
    (
        r"driver on your system is too old|driver version is insufficient|unsupported toolchain"
        r"|unsupported display driver|forward compatibility was attempted",
        HostError,
        "The host's driver is too old for this build of vLLM. Narrow the endpoint's allowed CUDA "
        "versions, or build the image with an older VLLM_VERSION.",
    ),
    (
        r"no kernel image is available",
        HostError,
        "This build of vLLM has no kernel for this host's GPU. Leave that GPU out of the endpoint.",
    ),
    (
        r"free memory on device|available memory on node|error in memory profiling",
        HostError,
        "Something else is using this memory. If it belongs there, lower GPU_MEMORY_UTILIZATION "
        "(on a CPU, VLLM_CPU_KVCACHE_SPACE).",
    ),
    (
        r"no cuda gpus|no nvidia driver|cuda unknown error|busy or unavailable|uncorrectable"
        r"|nccl error|address already in use|input/output error|stale file handle"
        r"|nvmlerror|no cuda-capable device|system not yet initialized|launch timed out"
        r"|cuda driver initialization failed|unspecified launch failure|cuda error: unknown error",
        HostError,
        "This looks like a fault of the host.",
    ),
    (
        TOO_FEW_STATE_BLOCKS,
        StartupError,
        "Unset MAX_NUM_SEQS, and the batch is fitted to this GPU.",
    ),
    (
        OUT_OF_MEMORY,
        StartupError,
        "The model and its KV cache do not fit. Lower MAX_MODEL_LEN or MAX_NUM_SEQS, raise "
        "or unset GPU_MEMORY_UTILIZATION (on a CPU, raise VLLM_CPU_KVCACHE_SPACE), use a quantized "
        "model, or choose a larger GPU or more of them (NUM_GPU_SHARD).",
    ),
]


def start_failure(cause: str | None) -> StartupError:
    """`cause` is None when the engine's process ended with no error message."""
    if cause is None:
        return HostError(
            "The engine's process was killed while it started, most likely because the host ran "
            "out of memory."
        )
    message = f"The engine failed to start. {cause[:2000]}"
    for words, kind, advice in _KNOWN_CAUSES:
        if re.search(words, cause, re.IGNORECASE):
            return kind(f"{message}\n{advice}")
    return StartupError(message)
