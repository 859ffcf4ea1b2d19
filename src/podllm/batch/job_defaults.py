"""The command's sampling and job options, which hold wherever a row gives none of its own."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from podllm.batch.reading.row import Row
from podllm.client.packing import sampling_of
from podllm.client.routes import TRANSCRIBE
from podllm.client.sampling_params import not_overridden
from podllm.client.schema import Schema
from podllm.errors import InvalidRequest
from podllm.fields.casts import OBJECT
from podllm.jobs.formats.openai.parameters import to_route_fields
from podllm.jobs.routes import GENERATING


@dataclass(frozen=True)
class JobDefaults:
    """Fills in what a row's job leaves unset."""

    sampling: dict[str, Any] = field(default_factory=dict)
    fields: dict[str, Any] = field(default_factory=dict)
    """Those of a job's `input` that are not about sampling."""
    schema: Schema | None = None
    embedding: dict[str, Any] | None = None
    """With `--embed`, the fields for the route's body."""
    names_model: bool = False
    """Whether `--model` was given."""

    def job(self, row: Row) -> dict[str, Any]:
        """Make a row's job, or raise why it cannot be sent."""
        if row.problem:
            raise InvalidRequest(f"{row.place}: {row.problem}")
        if row.is_request:
            return self.request_job(row.fields)
        if self.embedding is not None and (own := sorted(row.fields.keys() - {"prompt"})):
            cause = f"{own[0]} is an option, which --embed cannot apply to one row"
            raise InvalidRequest(f"{row.place}: {cause}. Use --column to keep it.")
        if "audio" in row.fields:
            return self._transcription_options(row)
        if "language" in self.fields:
            raise InvalidRequest(f"{row.place}: --language applies only to audio with no prompt.")
        job = self.native_job(row.fields)
        if row.follow_ups and ((asked := sampling_of(job)).n > 1 or not asked.detokenize):
            raise InvalidRequest("A row of several turns needs n of 1, and detokenize.", "n")
        return job

    def native_job(self, row_fields: Mapping[str, Any]) -> dict[str, Any]:
        job = {**self.fields, **_given(row_fields)}
        own = _given(OBJECT.read("sampling_params", job.get("sampling_params") or {}))
        return {**job, "sampling_params": not_overridden(self.sampling, [*job, *own]) | own}

    def _transcription_options(self, row: Row) -> dict[str, Any]:
        job = self.native_job(row.fields)
        options = job.pop("sampling_params") | job | _given({"schema": self.schema})
        if others := sorted(options.keys() - {*TRANSCRIBE.options, "model", "audio"}):
            raise InvalidRequest(f"{', '.join(others)} cannot be applied to a transcription.")
        return {name: value for name, value in options.items() if name != "audio"}

    def request_job(self, request: Mapping[str, Any]) -> dict[str, Any]:
        route = request["route"]
        # A result is one whole body.
        body = {k: v for k, v in request["body"].items() if k not in ("stream", "stream_options")}
        given = self.fields | self.sampling
        defaults = {name: value for name, value in given.items() if name in ("model", "cache_salt")}
        if route in GENERATING:
            defaults = to_route_fields(given, route)
            defaults.pop("apply_chat_template", None)
        return {**request, "body": body | not_overridden(defaults, _given(body))}


def _given(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
