import pytest

from podllm import StartupError
from podllm.errors import HostError


@pytest.mark.parametrize(
    ("cause", "kind", "advice"),
    [
        ("OutOfMemoryError: CUDA out of memory.", StartupError, "NUM_GPU_SHARD"),
        ("ValueError: No available memory for the cache blocks.", StartupError, "MAX_MODEL_LEN"),
        ("ValueError: ... (4.0 GiB KV cache is needed, which", StartupError, "MAX_MODEL_LEN"),
        ("RuntimeError: The NVIDIA driver on your system is too old", HostError, "CUDA versions"),
        ("CUDA driver version is insufficient for CUDA runtime", HostError, "CUDA versions"),
        ("ValueError: Free memory on device cuda:0 (2/24 GiB)", HostError, "GPU_MEMORY_UTIL"),
        ("RuntimeError: No CUDA GPUs are available", HostError, "No CUDA GPUs"),
        ("NVMLError_NoPermission: Insufficient Permissions", HostError, "fault of the host"),
        ("RuntimeError: Error 802: system not yet initialized", HostError, "fault of the host"),
        ("CUDA error: no kernel image is available for execution", HostError, "Leave that GPU"),
        ("RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED", StartupError, "do not fit"),
        (
            'NVML_SUCCESS == r INTERNAL ASSERT FAILED at "c10/cuda/CUDACachingAllocator.cpp"',
            StartupError,
            "do not fit",
        ),
        ("max_num_seqs (256) exceeds available Mamba cache blocks (190).", StartupError, "Unset"),
        ("KeyError: 'lm_head.weight'", StartupError, "lm_head.weight"),
        (None, HostError, "killed"),
    ],
)
def test_a_failed_start_keeps_its_cause_and_says_what_to_change(cause, kind, advice):
    from podllm.engine.start.failures import start_failure

    error = start_failure(cause)
    assert type(error) is kind
    assert (cause or "") in error.message
    assert advice in error.message
