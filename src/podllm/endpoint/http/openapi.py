"""`/docs` and `/openapi.json`, which FastAPI draws from the routes and their input's models."""

from collections.abc import Iterable
from importlib.metadata import version
from typing import Annotated, Any

import msgspec
from aiohttp import web
from fastapi import Body, Depends, FastAPI, Path, Query
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.security import HTTPBearer
from pydantic import BaseModel, Field, create_model

from podllm.endpoint.http.client_api import WAIT_MS
from podllm.endpoint.http.submission import Submission
from podllm.endpoint.queue.record import Status
from podllm.jobs.formats.native.input import Message, NativeInput
from podllm.jobs.sampling import Sampling

_JOB = {"input": {"prompt": "The capital of France is", "sampling_params": {"max_tokens": 8}}}
_CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 32}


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


# These are never called. Their signatures tell FastAPI what a route takes.
def _job(job: Annotated[JobRequest, Body(openapi_examples={"job": {"value": _JOB}})]) -> None: ...
def _id(id: str) -> None: ...
def _wait(wait: int = Query(None, ge=WAIT_MS[0], le=WAIT_MS[-1], description="In ms.")) -> None: ...
def _get(route: str = Path(examples=["models"])) -> None: ...
def _post(
    body: Annotated[dict[str, Any], Body(openapi_examples={"chat": {"value": _CHAT}})],
    route: str = Path(examples=["chat/completions"]),
) -> None: ...


_TAKEN_BY_JOB_ROUTES: dict[str, list[Any]] = {
    "run": [_job],
    "runsync": [_job, _wait],
    **{name: [_id, _wait] for name in ("status", "status-sync")},
    **{name: [_id] for name in ("cancel", "retry", "stream")},
}


def render(routes: Iterable[web.RouteDef]) -> dict[str, tuple[bytes, str]]:
    """Return each page's body and content type, by the page's name."""
    api = FastAPI(
        title="podllm",
        version=version("podllm"),
        description="RunPod's client API. Each route also answers under `/v2/{endpoint}`.",
        dependencies=[Depends(HTTPBearer())],
        responses={"default": {"description": "An OpenAI error object that names the cause."}},
    )
    for route in routes:
        taken = _TAKEN_BY_JOB_ROUTES.get(name := route.path.split("/")[1], [])
        api.add_api_route(
            route.path,
            lambda: None,
            methods=[route.method],
            name=name,
            summary=route.handler.__doc__,
            dependencies=[Depends(signature) for signature in taken],
            response_model=JobReport if taken and name != "stream" else None,
        )
    summary = "An OpenAI route, with its own statuses and SSE. Also under /v1."
    api.get("/openai/v1/{route}", summary=summary)(_get)
    api.post("/openai/v1/{route}", summary=summary)(_post)
    page = get_swagger_ui_html(openapi_url="openapi.json", title="podllm")
    return {
        "openapi.json": (msgspec.json.encode(api.openapi()), "application/json"),
        "docs": (bytes(page.body), "text/html"),
    }
