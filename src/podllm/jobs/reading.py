"""Reads a job of either format, and checks it against the limits and the model."""

import msgspec

from podllm.config import Settings
from podllm.errors import InvalidRequest
from podllm.fields.casts import show
from podllm.jobs import limits, routes
from podllm.jobs.engine_protocol import Conversation, ModelInfo
from podllm.jobs.formats.native.input import NativeRequest, read_native
from podllm.jobs.formats.openai.request import RouteCall, convert_native, read_openai
from podllm.jobs.prompts import native_prompts, route_prompts
from podllm.jobs.service import Job
from podllm.jobs.shape import ROUTE_NAMES, JobShape
from podllm.system.threads import compute, read_json


async def parse_job(job: Job, settings: Settings) -> Job:
    """Parse an input that the job loop has left as JSON, if it is within the limits."""
    if not isinstance(raw := job.get("input"), msgspec.Raw):
        return _with_tidy_route(job, settings)
    await compute(limits.check_value_count, bytes(raw), settings)
    try:
        job = {**job, "input": await read_json(bytes(raw))}
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"input cannot be read as JSON: {error}", "input") from None
    return _with_tidy_route(job, settings)


def _with_tidy_route(job: Job, settings: Settings) -> Job:
    """A `wrap` compares routes as texts, so a stray slash would take a job past its checks."""
    job_input = job.get("input")
    if not isinstance(job_input, dict) or not JobShape.of(job_input, settings).names_route:
        return job
    named = {name: job_input.get(name) for name in ROUTE_NAMES}
    tidied = {name: routes.tidy(path) for name, path in named.items() if isinstance(path, str)}
    return {**job, "input": job_input | tidied}


async def read_request(
    job_input: object, shape: JobShape, settings: Settings, model: ModelInfo
) -> NativeRequest | RouteCall:
    """A large job is read in a thread."""
    if not isinstance(job_input, dict):
        wanted = "input must be an object with a prompt or messages"
        raise InvalidRequest(f"{wanted}, got {show(job_input)}", "input")

    def read() -> NativeRequest | RouteCall:
        limits.check_size(job_input, settings)
        if shape.names_route:
            request: NativeRequest | RouteCall = read_openai(job_input, settings, model)
        else:
            request = (convert_native if shape.openai else read_native)(job_input, settings, model)
        if settings.default_system_prompt:
            _default_system_prompt(request, settings.default_system_prompt)
        return request

    return read() if limits.is_small(job_input) else await compute(read)


def _default_system_prompt(request: NativeRequest | RouteCall, text: str) -> None:
    if isinstance(request, RouteCall):
        prompts = route_prompts(request.route, request.body)
    else:
        chats = [one.messages for one in request.prompts if isinstance(one, Conversation)]
        prompts = native_prompts({"messages": chats})
    for prompt in prompts:
        if prompt.kind == "chat" and not prompt.has_system:
            prompt.add_system(text)
