"""Holds what the queue got for a job to what was ordered."""

import json
import re
from itertools import groupby, takewhile
from typing import Any

from benchmarks.soak.orders import Order
from podllm.jobs import sse
from tests.support.queue import Job


def is_error(chunk: Any) -> bool:
    return isinstance(chunk, str) and chunk.startswith('data: {"error"')


def is_plain_stream(job_input: dict[str, Any]) -> bool:
    """Whether its chunks have no numbers, so that a reader would take a repeat for new text."""
    return bool(job_input.get("openai_input", {}).get("stream")) and not job_input["number_chunks"]


def audit(order: Order, job: Job, unanswered: set[int], in_doubt: bool = False) -> str | None:
    """What is wrong with a job. `unanswered` has the ids of uploads whose reply was lost."""
    pairs = zip(job.chunk_uploads, job.chunks, strict=True)
    confirmed = [chunk for upload, chunk in pairs if id(upload) not in unanswered]
    if job.cancelled:
        return _audit_cancelled(job, unanswered)
    results = [upload for upload in job.result_uploads if id(upload) not in unanswered]
    if len(results) != 1 or len({upload.body for upload in job.result_uploads}) != 1:
        return f"it ended {len(results)} times"
    if order.tokens is None:
        refused = job.error and job.error["type"] == "invalid_request_error"
        last_chunks = [{"error": job.error}] if order.input["stream"] else []
        return (
            None if refused and confirmed == last_chunks else "it was not refused as it should be"
        )
    if job.error:
        return f"it failed: {job.error['message']}"
    if is_plain_stream(order.input):
        return _audit_plain_stream(job, in_doubt) or _audit_answer(order, job)
    result_only = not order.input.get("openai_input", {"stream": True})["stream"]
    wanted = [] if result_only else job.output
    if not confirmed == [chunk for chunk, _ in groupby(job.chunks)] == wanted:
        return "its stream differs from its result"
    if [*map(_number, wanted)] != [*range(len(wanted))]:
        return "its numbers would not show a repeat"
    return _audit_answer(order, job)


def _number(chunk: Any) -> int | None:
    return sse.split_number(chunk)[0] if isinstance(chunk, str) else chunk.get("seq")


def _audit_cancelled(job: Job, unanswered: set[int]) -> str | None:
    """It has no result to compare with, but no text may follow a lost reply."""
    answered = [*takewhile(lambda upload: id(upload) not in unanswered, job.chunk_uploads)]
    if is_plain_stream(job.input) and not all(map(is_error, job.chunks[len(answered) + 1 :])):
        return "its stream went on after a lost reply"
    return None


def _audit_plain_stream(job: Job, in_doubt: bool) -> str | None:
    """Read a stream as an OpenAI client does, which drops no repeat and raises an error."""
    read = list(takewhile(lambda chunk: not is_error(chunk), job.chunks))
    if not (rest := job.chunks[len(read) :]):
        return None if read == job.output else "its stream differs from its result"
    if read != job.output[: len(read)] or not all(map(is_error, rest)):
        return "its failed stream differs from its result"
    return None if in_doubt else "its stream failed for no reason"


def _audit_answer(order: Order, job: Job) -> str | None:
    if order.pattern:
        text = "".join(chunk["choices"][0]["text"] for chunk in job.output)
        return None if re.fullmatch(order.pattern, text) else f"{text!r} breaks its constraint"
    counts = re.findall(r'(?:completion_tokens|output)\\?": ?(\d+)', json.dumps(job.output))
    return None if counts and int(counts[-1]) == order.tokens else "it has the wrong length"
