"""Reads a job of either format into a checked `Request`."""

import msgspec

from podllm.config import Settings
from podllm.errors import InvalidRequest
from podllm.fields.casts import show
from podllm.jobs import limits, routes
from podllm.jobs.engine_protocol import ModelInfo
from podllm.jobs.formats.native.request import NativeRequest, read_native
from podllm.jobs.formats.openai.request import RouteRequest, convert_native, read_openai
from podllm.jobs.prompts import find_prompts
from podllm.jobs.service import Job
from podllm.jobs.shape import ROUTE_NAMES, JobShape
from podllm.system.threads import compute, read_json


async def parse_job(job: Job, settings: Settings) -> Job:
    """Parse an input that the job loop has left as JSON, and tidy its route."""
    if isinstance(job_input := job.get("input"), msgspec.Raw):
        await compute(limits.check_value_count, text := bytes(job_input), settings)
        try:
            job_input = await read_json(text)
        except (ValueError, RecursionError) as error:
            raise InvalidRequest(f"input cannot be read as JSON: {error}", "input") from None
    if isinstance(job_input, dict) and JobShape.of(job_input, settings).names_route:
        # A wrap compares routes as texts, so a stray slash would take a job past its checks.
        named = [name for name in ROUTE_NAMES if isinstance(job_input.get(name), str)]
        job_input = job_input | {name: routes.tidy(job_input[name]) for name in named}
    return {**job, "input": job_input}


async def read_request(
    job_input: object, shape: JobShape, settings: Settings, model: ModelInfo
) -> NativeRequest | RouteRequest:
    """Read, check and complete a job's input, in a thread if it is large."""
    if not isinstance(job_input, dict):
        wanted = "input must be an object with a prompt or messages"
        raise InvalidRequest(f"{wanted}, got {show(job_input)}", "input")
    reader = read_openai if shape.names_route else convert_native if shape.openai else read_native

    def read() -> NativeRequest | RouteRequest:
        limits.check_size(job_input, settings)
        request = reader(job_input, settings, model)
        limits.check_request(request, settings, model)
        if system := settings.default_system_prompt:
            for prompt in find_prompts(request.route, request.fields):
                if prompt.kind == "chat" and not prompt.has_system:
                    prompt.add_system(system)
        return request

    return read() if limits.is_small(job_input) else await compute(read)
