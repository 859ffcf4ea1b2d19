"""Turns a request into a queued job, and gives the response its `X-Request-Id`."""

import json
import logging
import uuid
from dataclasses import dataclass
from typing import Annotated, Any

from aiohttp import web
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from podllm.endpoint.http.bodies import RawBody
from podllm.endpoint.queue.job_queue import JobQueue
from podllm.endpoint.queue.record import JobRecord
from podllm.errors import InvalidRequest
from podllm.fields.casts import number, show
from podllm.jobs.caller import REQUEST_ID, request_id_in
from podllm.system import strict_json
from podllm.system.logs import log_fields

log = logging.getLogger(__name__)

# Newer releases of aiohttp warn of a plain name, and older ones take nothing else.
_JOB: Any = web.RequestKey("job", JobRecord) if hasattr(web, "RequestKey") else "job"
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
    """The body of `/run` and `/runsync`."""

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


@dataclass(frozen=True)
class Submitter:
    queue: JobQueue
    api_key: str | None

    def submit(self, request: web.Request, submission: Submission, *, sync: bool) -> JobRecord:
        """Queue a job with its request's headers. `sync` is for a caller who waits for it."""
        limits, policy = self.queue.limits, submission.policy or Policy()
        job = JobRecord(
            id=f"{'sync-' if sync else ''}{uuid.uuid4()}",
            input=submission.input,
            execution_timeout=(policy.executionTimeout or limits.execution_timeout * 1000) / 1000,
            ttl=(policy.ttl or limits.ttl * 1000) / 1000,
            retention=limits.runsync_retention if sync else limits.run_retention,
            webhook=submission.webhook,
            headers=self._headers(request),
        )
        self.queue.submit(job)
        request[_JOB] = job
        return job

    def _headers(self, request: web.Request) -> bytes:
        """The headers as JSON, less the endpoint's own key and an unusable request id."""
        key, headers = self.api_key, dict[str, list[str]]()
        for name, text in request.headers.items():
            if not (key and name.lower() in ("authorization", "x-api-key") and key in text):
                headers.setdefault(name.lower(), []).append(text)
        headers.pop(REQUEST_ID.lower(), None)
        if request_id := request_id_in(request.headers):
            headers[REQUEST_ID.lower()] = [request_id]
        return strict_json.dumps_plain({name: ", ".join(texts) for name, texts in headers.items()})


async def return_request_id(request: web.Request, response: web.StreamResponse) -> None:
    job: JobRecord | None = request.get(_JOB)
    if request_id := request_id_in(request.headers) or (job.attempt_id if job else None):
        response.headers[REQUEST_ID] = request_id
        if response.status >= 400 and not (job and job.taken_at):  # No worker will log it.
            log_fields(log, outcome="refused", status=response.status, request_id=request_id)
