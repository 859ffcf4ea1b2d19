"""The kinds of failure, and their form on the wire: OpenAI's error object."""

import json
import math
from typing import Any, ClassVar


class PodllmError(Exception):
    """A failure with a message that its reader can act on."""

    type: ClassVar[str] = "server_error"
    default_code: ClassVar[int] = 500

    def __init__(self, message: str, param: str | None = None, code: int | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.param = param
        self.code = code or self.default_code

    def body(self) -> dict[str, Any]:
        """The object that a caller gets."""
        fields = {"message": self.message, "type": self.type, "param": self.param}
        return {"error": {**fields, "code": self.code}}

    def text(self) -> str:
        """A failed job's `error`."""
        return json.dumps(self.body())


class InvalidRequest(PodllmError):
    """The caller's to fix."""

    type = "invalid_request_error"
    default_code = 400


class ServerError(PodllmError):
    """Worth a retry."""


class RateLimited(ServerError):
    """Worth a retry after `retry_after` seconds, which HTTP callers get as `Retry-After`."""

    type = "rate_limit_error"
    default_code = 429

    def __init__(
        self,
        message: str,
        param: str | None = None,
        code: int | None = None,
        *,
        retry_after: float = 1,
    ) -> None:
        super().__init__(message, param, code)
        self.retry_after = max(math.ceil(retry_after), 0)

    def body(self) -> dict[str, Any]:
        return {"error": {**super().body()["error"], "retry_after": self.retry_after}}


class StartupError(PodllmError):
    """The operator's to fix."""

    type = "startup_error"
    default_code = 503


class HostError(StartupError):
    """A failed start that a restart or another host may cure, so no job is spent on it."""


def read_error(error: object) -> PodllmError:
    """Rebuild an exception from a job's `error` or an error body.

    RunPod itself reports some failures in plain text; those are worth a retry.
    """
    parsed = error
    if isinstance(error, str | bytes):
        try:
            parsed = json.loads(error)
        except ValueError:
            parsed = None
    fields = parsed.get("error", parsed) if isinstance(parsed, dict) else None
    if not isinstance(fields, dict) or "message" not in fields:
        text = error.decode(errors="replace") if isinstance(error, bytes) else str(error)
        return ServerError(text)
    kinds = (InvalidRequest, StartupError)
    kind = next((kind for kind in kinds if kind.type == fields.get("type")), ServerError)
    code, wait = fields.get("code"), fields.get("retry_after")
    said = str(fields["message"]), fields.get("param"), code if type(code) is int else None
    if fields.get("type") == RateLimited.type and type(wait) is int:
        return RateLimited(*said, retry_after=wait)
    return kind(*said)
