"""Classifies vLLM's exceptions in a job as the caller's or the server's."""

import logging
import traceback

from vllm.entrypoints.serve.exception_handling.error_response import create_error_response
from vllm.exceptions import VLLMError

from podllm.errors import InvalidRequest, PodllmError, ServerError

log = logging.getLogger(__name__)


def own_bug(error: BaseException) -> ServerError | None:
    """Return a 500 for a plain exception that podllm's own code raised.

    vLLM would blame every `ValueError` and `TypeError` on the caller.
    """
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_ours = frames and frames[-1].f_globals.get("__name__", "").startswith("podllm.")
    if not is_ours or isinstance(error, PodllmError | VLLMError):
        return None
    log.error("A job failed on a bug in podllm.", exc_info=error)
    return ServerError(f"podllm failed on this job: {type(error).__name__}: {str(error)[:500]}")


def job_failure(error: Exception, field: str | None = None) -> PodllmError:
    """The caller's error or the server's, as vLLM's own routes would classify it."""
    if isinstance(error, PodllmError):
        return error
    if bug := own_bug(error):
        return bug
    verdict = create_error_response(error).error
    if 400 <= verdict.code < 500 or isinstance(error, NotImplementedError):
        return InvalidRequest(verdict.message[:2000], field or verdict.param)
    cause = error.__cause__ or error
    return ServerError(f"The engine failed on this job: {type(cause).__name__}: {str(cause)[:500]}")
