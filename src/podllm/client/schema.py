"""Answers in a given shape: the constraint that is sent, and the reading of what comes back."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from pydantic import BaseModel, PydanticUserError, ValidationError

from podllm.client.results import Answer
from podllm.errors import InvalidRequest
from podllm.fields.casts import OBJECT, Cast, show, to_object
from podllm.jobs.structured import SPELLINGS

_JSON_SCHEMA = Cast("a pydantic model or a JSON schema", to_object)


@dataclass(frozen=True)
class Schema:
    definition: dict[str, Any]
    model: type[BaseModel] | None = None

    @classmethod
    def read(cls, given: Any) -> Self:
        """Read a pydantic model, a JSON schema, or OpenAI's wrapping of one."""
        if isinstance(given, type) and issubclass(given, BaseModel):
            try:
                return cls(given.model_json_schema(), given)
            except PydanticUserError as error:
                message = f"schema {given.__name__} has no JSON form: {error.message}"
                raise InvalidRequest(message, "schema") from None
        definition = _JSON_SCHEMA.read("schema", given)
        for wrapper in ("json_schema", "schema"):
            if isinstance(definition.get(wrapper), dict):
                definition = definition[wrapper]
        # Unknown keywords constrain nothing, so an example answer would pass for a schema.
        if definition.keys().isdisjoint(
            ("type", "properties", "items", "enum", "const", "$ref", "anyOf", "oneOf", "allOf")
        ):
            raise InvalidRequest(
                'schema must be a JSON schema, such as {"type": "object", "properties": '
                f'{{"label": {{"type": "string"}}}}}}, got {show(definition)}',
                "schema",
            )
        return cls(definition)

    def constrain(self, job: Mapping[str, Any]) -> dict[str, Any]:
        """Return a native job's input with this as its constraint."""
        given = {**OBJECT.read("sampling_params", job.get("sampling_params") or {}), **job}
        for name in SPELLINGS:
            if given.get(name) is not None:
                raise InvalidRequest(f"schema and {name} are two constraints. Give one.", name)
        if given.get("detokenize") is False:
            raise InvalidRequest("schema needs text, so detokenize must be true.", "detokenize")
        return {**job, "structured_outputs": {"json": self.definition}}

    def parse(self, answer: Answer) -> Answer:
        """Give each choice `parsed`. One that cannot have it fails the whole answer."""
        if any(choice.get("tool_calls") for choice in answer.choices):
            return answer
        try:
            choices = [{**choice, "parsed": self._value(choice)} for choice in answer.choices]
        except InvalidRequest as error:
            return Answer(usage=answer.usage, error=error)
        return replace(answer, choices=choices)

    def _value(self, choice: Mapping[str, Any]) -> Any:
        text = choice.get("content") or choice["text"]
        cut_off = choice["finish_reason"] == "length"
        try:
            # Some grammar back ends let a raw line end into a string.
            value = json.loads(text, strict=False)
        except ValueError:
            raise _unfinished(text, cut_off) from None
        if cut_off and type(value) in (int, float):  # Half a number is a number too.
            raise _unfinished(text, cut_off)
        try:
            return self.model.model_validate_json(json.dumps(value)) if self.model else value
        except ValidationError as error:
            raise InvalidRequest(f"The answer does not fit the schema: {error}", "schema") from None


def _unfinished(text: str, cut_off: bool) -> InvalidRequest:
    ending = f"It ends with {json.dumps(text[-60:])}."
    if cut_off:
        message = "The answer was cut off before its JSON was whole. Raise max_tokens."
        return InvalidRequest(f"{message} {ending}", "max_tokens")
    return InvalidRequest(f"The answer is not whole JSON, as after a stop text. {ending}", "schema")
