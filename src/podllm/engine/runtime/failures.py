"""Classifies vLLM's exceptions in a job as the caller's or the server's."""

from vllm.entrypoints.serve.exception_handling.error_response import create_error_response

from podllm.errors import InvalidRequest, PodllmError, ServerError


def job_failure(error: Exception, field: str | None = None) -> PodllmError:
    """The caller's error or the server's, as vLLM's own routes would classify it."""
    if isinstance(error, PodllmError):
        return error
    verdict = create_error_response(error).error
    if 400 <= verdict.code < 500 or isinstance(error, NotImplementedError):
        return InvalidRequest(verdict.message[:2000], field or verdict.param)
    cause = error.__cause__ or error
    return ServerError(f"The engine failed on this job: {type(cause).__name__}: {str(cause)[:500]}")
