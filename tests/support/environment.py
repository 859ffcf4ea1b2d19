"""The environment that tests and benchmarks run in."""

import os

# Without these the RunPod SDK and vLLM dial outside addresses.
STAY_LOCAL = {
    "RUNPOD_SKIP_AUTO_SYSTEM_CHECKS": "true",
    "RUNPOD_SKIP_GPU_CHECK": "true",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    # No URL, so that a command which is not pointed at a stand-in fails before it dials.
    "RUNPOD_API_BASE_URL": "nowhere",
}


def child_environment(**variables: object) -> dict[str, str]:
    given = {name: str(value) for name, value in variables.items()}
    inherited = dict(os.environ)
    # vLLM sets this in any test process that has built its configuration.
    inherited.pop("VLLM_WORKER_MULTIPROC_METHOD", None)
    return {**inherited, **STAY_LOCAL, "PYTHONUNBUFFERED": "1", **given}
