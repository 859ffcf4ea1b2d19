"""A job's format, found before it is checked, so that even a bad job's error is in that format."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from podllm.config import Settings
from podllm.errors import PodllmError
from podllm.fields.casts import to_flag
from podllm.jobs import routes, sse
from podllm.jobs.service import Delivery

ROUTE_NAMES = ("openai_route", "route")
BODY_NAMES = ("openai_input", "body")
_DECIDING = (*ROUTE_NAMES, *BODY_NAMES, "prompt", "messages", "stream", "use_openai_format")
_Outline = msgspec.defstruct(
    "_Outline", [(n, msgspec.Raw, msgspec.Raw(b"null")) for n in _DECIDING]
)


@dataclass(frozen=True)
class JobShape:
    """Native or OpenAI, streamed or not."""

    names_route: bool
    """An OpenAI job, as opposed to a prompt or messages."""
    openai: bool
    """Answered by an OpenAI route."""
    stream: bool
    names_events: bool
    """Its SSE events have a name, and none says [DONE]."""
    raw: bool
    """SSE leaves as text, not as lists of parsed events."""

    @classmethod
    def of(cls, job_input: object, settings: Settings) -> "JobShape":
        if isinstance(job_input, msgspec.Raw):
            job_input = _outline(job_input, depth=2)
        fields = job_input if isinstance(job_input, dict) else {}
        route, body = first_of(fields, ROUTE_NAMES), first_of(fields, BODY_NAMES)
        # `route` and `body` are common words: beside a prompt they are the caller's own.
        native = first_of(fields, ("prompt", "messages")) is not None
        explicit = first_of(fields, ("openai_route", "openai_input")) is not None
        names_route = explicit or (not native and (route is not None or body is not None))
        holder = body if names_route else fields
        stream = isinstance(holder, dict) and _flag(holder.get("stream"), default=False)
        by_default = settings.output_format == "openai"
        openai = names_route or _flag(fields.get("use_openai_format"), default=by_default)
        names_events = names_route and routes.split(route)[0] in (routes.RESPONSES, routes.MESSAGES)
        return cls(names_route, openai, stream, names_events, settings.raw_openai_output)

    @property
    def sse(self) -> bool:
        return self.openai and self.stream

    @property
    def delivery(self) -> Delivery:
        if self.stream:
            return Delivery.STREAM
        return Delivery.RESULT_ONLY if self.names_route else Delivery.WHOLE

    def labels(self, job_input: object, default_model: str) -> dict[str, str]:
        """The route and the model that a job asks for, short enough to log."""
        fields = job_input if isinstance(job_input, dict) else {}
        route, holder = "native", fields
        if self.names_route:
            route = first_of(fields, ROUTE_NAMES) or routes.CHAT
            holder = first_of(fields, BODY_NAMES)
        model = (isinstance(holder, dict) and holder.get("model")) or default_model
        asked = {"route": route, "model": model}
        return {name: text[:200] for name, text in asked.items() if isinstance(text, str)}

    def error_chunk(self, error: PodllmError) -> Any:
        if not self.openai:
            return error.body()
        event = {"type": "error", **error.body()} if self.names_events else error.body()
        return sse.encode(event, named=self.names_events) if self.raw else [event]


def _outline(value: msgspec.Raw, depth: int) -> Any:
    """Read the fields that decide a shape from JSON, without parsing the rest."""
    with suppress(msgspec.MsgspecError, RecursionError):
        if len(value) < 100:
            return msgspec.json.decode(value)
        if depth:
            fields = msgspec.structs.asdict(msgspec.json.decode(value, type=_Outline))
            return {name: _outline(inner, depth - 1) for name, inner in fields.items()}
    return {}


def first_of(fields: dict[str, Any], names: tuple[str, ...]) -> Any:
    return next((fields[name] for name in names if fields.get(name) is not None), None)


def _flag(value: object, *, default: bool) -> bool:
    try:
        return to_flag(value)
    except ValueError:
        return default
