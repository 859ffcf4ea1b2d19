"""vLLM's exceptions, as errors that say whose they are to fix."""

import re

from vllm.entrypoints.serve.exception_handling.error_response import create_error_response

from podllm.errors import HostError, InvalidRequest, PodllmError, ServerError, StartupError

_HOST_FAULTS = re.compile(
    r"free memory on device|available memory on node|no cuda gpus|no nvidia driver|cuda driver"
    r"|cuda unknown error|busy or unavailable|uncorrectable|\becc\b|nccl error|address already in"
    r"|error in memory profiling|failed to infer device|input/output error|stale file handle",
    re.IGNORECASE,
)
_TOO_LARGE = re.compile(
    r"out ?of ?memory|no available memory|kv cache is needed|cannot auto-fit", re.IGNORECASE
)


def start_failure(cause: str | None) -> StartupError:
    """`cause` is None when the engine's process ended without a word."""
    if cause is None:
        return HostError(
            "The engine's process was killed while it started, most likely because the host ran "
            "out of memory."
        )
    message = f"The engine failed to start. {cause[:2000]}"
    if _HOST_FAULTS.search(cause):
        return HostError(message)
    if _TOO_LARGE.search(cause):
        message += (
            "\nThe model does not fit. Lower MAX_MODEL_LEN or MAX_NUM_SEQS, use a quantized model, "
            "or choose a larger GPU or more of them (NUM_GPU_SHARD)."
        )
    return StartupError(message)


def job_failure(error: Exception, field: str | None = None) -> PodllmError:
    """Judged as vLLM's own routes would judge it."""
    if isinstance(error, PodllmError):
        return error
    verdict = create_error_response(error).error
    if 400 <= verdict.code < 500 or isinstance(error, NotImplementedError):
        return InvalidRequest(verdict.message[:2000], field or verdict.param)
    cause = error.__cause__ or error
    return ServerError(f"The engine failed on this job: {type(cause).__name__}: {str(cause)[:500]}")
