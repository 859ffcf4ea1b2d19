"""The OpenAPI description, drawn from the routes and from the models that check their input."""

from collections.abc import Iterable
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from aiohttp import web
from pydantic import BaseModel, Field, create_model
from pydantic.json_schema import models_json_schema

from podllm.endpoint.http.client_api import WAIT_MS
from podllm.endpoint.http.responses import JSON
from podllm.endpoint.http.submission import Submission
from podllm.endpoint.queue.record import Status
from podllm.jobs.formats.native.input import Message, NativeInput
from podllm.jobs.sampling import Sampling

Schema = dict[str, Any]


def _as_sent(name: str, sent_type: object) -> Any:
    return sent_type, Field(default=None, description=NativeInput.model_fields[name].description)


# NativeInput holds these three fields as they are once read, and callers need them as sent.
NativeJob = create_model(
    "NativeJob",
    __base__=NativeInput,
    __doc__=NativeInput.__doc__,
    prompt=_as_sent("prompt", str | list[int] | list[str | list[int]]),
    messages=_as_sent("messages", list[Message] | list[list[Message]]),
    sampling_params=_as_sent("sampling_params", Sampling),
)


class OpenAIJob(BaseModel):
    openai_route: str = "/v1/chat/completions"
    openai_input: dict[str, Any] = Field(description="The route's own request body.")


class JobRequest(Submission):
    input: NativeJob | OpenAIJob


class JobReport(BaseModel):
    id: str
    status: Status
    delayTime: int | None = Field(default=None, description="Milliseconds in the queue.")
    executionTime: int | None = Field(default=None, description="Milliseconds with the worker.")
    output: list[Any] | None = Field(default=None, description="The job's chunks.")
    error: str | None = Field(default=None, description="An OpenAI error object, as JSON text.")


_MODELS = "#/components/schemas/"
_ID = {"name": "id", "in": "path", "required": True, "schema": {"type": "string"}}
_WAIT = {
    "name": "wait",
    "in": "query",
    "description": "Milliseconds to wait for the job to end.",
    "schema": {"type": "integer", "minimum": WAIT_MS[0], "maximum": WAIT_MS[-1]},
}
_JOB = {"input": {"prompt": "The capital of France is", "sampling_params": {"max_tokens": 8}}}
_CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 32}
_REFUSAL = {"description": "An OpenAI error object that names the cause."}


def describe(routes: Iterable[web.RouteDef]) -> Schema:
    _, models = models_json_schema(
        [(JobRequest, "validation"), (JobReport, "validation")], ref_template=_MODELS + "{model}"
    )
    paths = {route.path: {route.method.lower(): _operation(route)} for route in routes}
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "podllm",
            "version": _version(),
            "description": "RunPod's client API. Each route also answers under `/v2/{endpoint}`.",
        },
        "paths": paths | {"/openai/v1/{route}": _openai_operations()},
        "components": {
            "schemas": models["$defs"],
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
        "security": [{"key": []}, {}],
    }


def _operation(route: web.RouteDef) -> Schema:
    name = route.path.split("/")[1]
    success: Schema = {"description": "Success"}
    operation: Schema = {
        "summary": route.handler.__doc__ or name,
        "parameters": [_ID] if "{id}" in route.path else [],
        "responses": {"200": success, "default": _REFUSAL},
    }
    if name in ("run", "runsync"):
        operation["requestBody"] = _content({"$ref": _MODELS + JobRequest.__name__}, example=_JOB)
    if name in ("runsync", "status", "status-sync"):
        operation["parameters"].append(_WAIT)
    if name in ("run", "runsync", "status", "status-sync", "cancel", "retry"):
        success |= _content({"$ref": _MODELS + JobReport.__name__})
    return operation


def _openai_operations() -> Schema:
    def operation(example_route: str) -> Schema:
        return {
            "summary": "An OpenAI route, with its own statuses and SSE. Also under /v1.",
            "parameters": [{**_ID, "name": "route", "example": example_route}],
            "responses": {"200": {"description": "The route's own answer"}, "default": _REFUSAL},
        }

    body = _content({"type": "object"}, example=_CHAT)
    return {
        "get": operation("models"),
        "post": {**operation("chat/completions"), "requestBody": body},
    }


def _content(schema: Schema, **example: Any) -> Schema:
    return {"content": {JSON: {"schema": schema, **example}}}


def _version() -> str:
    try:
        return version("podllm")
    except PackageNotFoundError:  # Run from a source folder.
        return "unknown"
