"""Holds a route's answers and tool calls to their schemas, as the caller will read them.

Only the route's parser can tell a call's arguments, which many models do not write as JSON.
"""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from podllm.errors import InvalidRequest
from podllm.jobs import routes
from podllm.jobs.engine_protocol import Engine
from podllm.jobs.formats.openai.tools import forces_call, functions_of
from podllm.jobs.structured import read_constraint, schema_constraint

Body = dict[str, Any]


@dataclass
class _Answer:
    text: str = ""
    names: dict[int, str] = field(default_factory=dict)
    arguments: defaultdict[int, str] = field(default_factory=lambda: defaultdict(str))

    def add_call(self, index: int, name: str | None, arguments: str | None) -> None:
        self.names[index] = name or self.names.get(index, "")
        self.arguments[index] += arguments or ""


class AnswerCheck:
    """Reads a route's body, or each event of its stream. It raises where an answer ends badly."""

    def __init__(self, route: str, body: Body, engine: Engine) -> None:
        self._route, self._engine = route, engine
        body = body if route in routes.GENERATING else {}
        self._constraint = schema_constraint(_constraint_in(body, engine.model.routes[route]))
        self._must_call = forces_call(body) and route != routes.COMPLETIONS
        self._strict = {
            str(function.get("name")): function.get("parameters") or function.get("input_schema")
            for function in functions_of(body)
            if function.get("strict")
        }
        self._answers: defaultdict[int, _Answer] = defaultdict(_Answer)
        self.applies = bool(self._constraint or self._must_call or self._strict)
        if self._constraint and body.get("echo"):
            message = "echo cannot be used with a schema, since the echoed text would not fit it."
            raise InvalidRequest(message, "echo")

    async def read(self, data: Body) -> None:
        if self._route == routes.RESPONSES:
            finished = self._read_response(data.get("response", data))
        elif self._route == routes.MESSAGES:
            finished = self._read_message(data)
        else:
            finished = [one["index"] for one in data["choices"] if self._read_choice(one)]
        for index in finished:
            await self._check(self._answers.pop(index))

    def _read_choice(self, choice: Body) -> bool:
        answer, part = self._answers[choice["index"]], choice.get("message") or choice.get("delta")
        answer.text += (part.get("content") if part else choice.get("text")) or ""
        for position, call in enumerate((part or {}).get("tool_calls") or ()):
            made = call.get("function") or {}
            answer.add_call(call.get("index", position), made.get("name"), made.get("arguments"))
        return choice.get("finish_reason") in ("stop", "tool_calls")

    def _read_response(self, response: Body) -> list[int]:
        """A stream's last event holds the whole response."""
        if response.get("status") != "completed":
            return []
        answer = self._answers[0]
        for index, item in enumerate(response["output"]):
            if item["type"] == "message":
                answer.text += "".join(part.get("text", "") for part in item["content"])
            elif item["type"].endswith("_call"):
                answer.add_call(index, item.get("name"), item.get("arguments"))
        return [0]

    def _read_message(self, data: Body) -> list[int]:
        answer, delta = self._answers[0], data.get("delta", {})
        blocks = data.get("content") or [data.get("content_block", delta)]
        for index, block in enumerate(blocks, data.get("index", 0)):
            answer.text += block.get("text") or ""
            if block.get("type") in ("tool_use", "input_json_delta"):
                whole = block.get("input") and json.dumps(block["input"])
                answer.add_call(index, block.get("name"), whole or block.get("partial_json"))
        return [] if (delta or data).get("stop_reason") in (None, "max_tokens") else [0]

    async def _check(self, answer: _Answer) -> None:
        for index, name in answer.names.items():
            if schema := self._strict.get(name):
                arguments = answer.arguments[index] or "{}"
                if fault := await self._engine.validate({"json": schema}, arguments):
                    raise InvalidRequest(f"The model's call of {name} {fault}", "tools")
        if answer.names:
            return
        if self._must_call:
            message = "tool_choice asks for a call, and the answer ended without one."
            raise InvalidRequest(message, "tool_choice")
        if self._constraint and (
            fault := await self._engine.validate(self._constraint, answer.text)
        ):
            raise InvalidRequest(f"The answer {fault}", "structured_outputs")


def _constraint_in(body: Body, accepted: frozenset[str]) -> Body | None:
    match {name: value for name, value in body.items() if name in accepted}:
        case {"structured_outputs": dict(constraint)}:
            return constraint
        case (
            {"response_format": dict(given)}
            | {"text": {"format": dict(given)}}
            | {"output_config": {"format": dict(given)}}
        ):
            return read_constraint("response_format", {"type": "json_schema"} | given)
    return None
