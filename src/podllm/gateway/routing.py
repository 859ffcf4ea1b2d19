"""Chooses a call's endpoint by its `model`, and lists the models."""

from collections.abc import Sequence
from typing import Any

from podllm.errors import InvalidRequest, PodllmError
from podllm.fields.casts import show
from podllm.gateway.upstream import Upstream
from podllm.jobs import routes
from podllm.system.tasks import task_group


async def choose(upstreams: Sequence[Upstream], model: object) -> Upstream:
    """Find the endpoint that serves `model` or has that name. Wake one only as a last resort."""
    if len(upstreams) == 1:
        return upstreams[0]  # Its worker is the judge, and may load an adapter by that name.
    if not model or not isinstance(model, str):
        wanted = f"model must name one of {_choices(upstreams)}"
        raise InvalidRequest(f"{wanted}, got {show(model)}", "model")
    serving = [one for one in upstreams if model in one.models]
    if known := serving or [one for one in upstreams if model == one.name]:
        return known[0]
    failure: PodllmError | None = None
    for upstream in upstreams:
        try:
            if model in await upstream.list_models():
                return upstream
        except PodllmError as error:  # One endpoint that is down must not hide the others.
            failure = error
    raise failure or _no_such_model(model, upstreams)


async def describe_models(upstreams: Sequence[Upstream], model_id: str | None) -> dict[str, Any]:
    """The body of `/v1/models`, or of `/v1/models/{id}`."""
    async with task_group() as tasks:
        for upstream in upstreams:
            tasks.create_task(upstream.list_models())
    entries: dict[str, dict[str, Any]] = {}
    for upstream in upstreams:
        for name in upstream.models:
            entry = {"id": name, "object": "model", "created": 0, "owned_by": upstream.name}
            entries.setdefault(routes.tidy(name), entry)  # A folder's path may be the id.
    if model_id is None:
        return {"object": "list", "data": list(entries.values())}
    if routes.tidy(model_id) not in entries:
        raise _no_such_model(model_id, upstreams)
    return entries[routes.tidy(model_id)]


def _no_such_model(model: str, upstreams: Sequence[Upstream]) -> InvalidRequest:
    message = f"There is no model {show(model)}. These are: {_choices(upstreams)}"
    return InvalidRequest(message, "model", 404)


def _choices(upstreams: Sequence[Upstream]) -> str:
    return ", ".join(dict.fromkeys(name for one in upstreams for name in one.models or [one.name]))
