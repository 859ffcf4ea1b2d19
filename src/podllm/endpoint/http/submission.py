"""The body of `/run` and `/runsync`."""

import json
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from podllm.endpoint.http.bodies import RawBody
from podllm.errors import InvalidRequest
from podllm.fields.casts import number, show

_WEEK_MS = 7 * 24 * 3600 * 1000

Milliseconds = Annotated[float, number(1, _WEEK_MS)]


class Policy(BaseModel):
    """A job that outlasts one of these times ends as TIMED_OUT."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    executionTimeout: Milliseconds | None = None
    """Milliseconds from when the worker takes the job; 10 minutes."""
    ttl: Milliseconds | None = None
    """Milliseconds from when the job is sent; 24 hours."""
    lowPriority: bool | None = None
    """On RunPod, such a job starts no worker. Here no job does."""


class Submission(BaseModel):
    model_config = ConfigDict(extra="forbid")

    input: Any
    """Left as JSON bytes: it is the handler's to judge."""
    policy: Policy | None = None
    webhook: str | None = Field(default=None, description="A URL that gets the finished job.")


def read_submission(body: RawBody) -> Submission:
    if "input" not in body:
        raise InvalidRequest(
            'The body has no input. A job looks like {"input": {"prompt": "Hello"}}.', "input"
        )
    try:
        options = {name: json.loads(bytes(raw)) for name, raw in body.items() if name != "input"}
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"The fields beside input cannot be read: {error}.") from None
    try:
        return Submission.model_validate({**options, "input": bytes(body["input"])})
    except ValidationError as error:
        problem = error.errors()[0]
    param = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        model = Policy if len(problem["loc"]) > 1 else Submission
        known = ", ".join(model.model_fields)
        raise InvalidRequest(f"{param} is not known here. The known fields are {known}.", param)
    if problem["type"] == "value_error":
        raise InvalidRequest(f"{param} {problem['ctx']['error']}.", param)
    raise InvalidRequest(f"{param}: {problem['msg']}, got {show(problem['input'])}.", param)
