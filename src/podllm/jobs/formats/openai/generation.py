"""Has one of vLLM's routes answer a request, with one body or a stream of events."""

import asyncio
import re
from collections.abc import AsyncGenerator, Callable
from contextlib import AbstractAsyncContextManager, aclosing
from itertools import chain
from typing import Any

from podllm.config import Settings
from podllm.errors import InvalidRequest, PodllmError, ServerError, read_error
from podllm.fields.casts import show
from podllm.jobs import limits, routes, sse
from podllm.jobs.engine_protocol import Engine, JobScope, Response, current_job
from podllm.jobs.formats.openai.answers import AnswerCheck
from podllm.jobs.formats.openai.parameters import LENGTHS
from podllm.jobs.formats.openai.request import RouteRequest
from podllm.jobs.formats.openai.stream import JoinedEvents, MergedSteps
from podllm.jobs.service import check_result_size
from podllm.jobs.stream import Batching, Stream
from podllm.system import strict_json
from podllm.system.threads import read_json

_LEAST_LOGPROB_BYTES = {routes.CHAT: 50, routes.RESPONSES: 50, routes.COMPLETIONS: 20}
_COPIES_PER_TURN = 32
# vLLM's ways to say that a prompt does not fit, or fills the context. It gives these no code, and
# /v1/messages drops an error's `param`. A miss costs only the words that clients match.
_TOO_LONG = re.compile("maximum (context|model) length|exceeds the max_model_len")
_NO_ROOM = "max_tokens must be at least 1, got 0"


class RouteGeneration:
    def __init__(self, request: RouteRequest, engine: Engine, settings: Settings) -> None:
        self._request, self._engine = request, engine
        self._route, self._body = request.route, request.fields
        self._max_bytes = settings.max_result_bytes
        self._scope = JobScope(scoring=_prompt_logprobs_counter(self._body, self._max_bytes))
        self.usage = self._scope.usage_so_far
        self._check = AnswerCheck(self._route, self._body, engine)

    async def whole(self) -> Any:
        """Return the route's body. Give up as soon as what it gathers cannot fit the result."""
        least_bytes = 0

        def gathered(tokens: int, logprobs: int) -> None:
            nonlocal least_bytes
            least_bytes += tokens + _LEAST_LOGPROB_BYTES.get(self._route, 0) * logprobs
            if least_bytes > self._max_bytes and not giving_up.expired():
                giving_up.reschedule(0)

        # A beam search's logprobs are its own, and no part of the result.
        self._scope.gathered = None if self._body.get("use_beam_search") else gathered
        try:
            async with asyncio.timeout(None) as giving_up, self._send() as response:
                content = await self._read(response)
        except TimeoutError:
            check_result_size(least_bytes, self._max_bytes)
            raise
        finally:
            self._scope.gathered = None
        if response.content_type.startswith("text/") or not content:
            return content.decode(errors="replace")
        if "json" not in response.content_type:
            message = "A job's output is JSON, so it cannot carry raw bytes. Ask for base64."
            raise InvalidRequest(message, "encoding_format")
        body = await read_json(content)
        if self._check.applies:
            await self._check.read(body)
        if self._request.model_id:
            return _find_model(body["data"], self._request.model_id)
        if self._route in routes.AUDIO and self._body.get("response_format") == "text":
            return body["text"]  # vLLM accepts this format, and answers with JSON all the same.
        return self._rewrite(body) if self._route in (routes.CHAT, routes.COMPLETIONS) else body

    async def events(self) -> AsyncGenerator[str, None]:
        """Yield the route's events. Only those that are rewritten or checked are parsed."""
        rewrites_all = self._request.calls_function or self._request.samples.copies > 1
        may_reason = self._route == routes.CHAT and not self._engine.model.steps_may_merge
        async with self._send() as response, aclosing(sse.split(response.body)) as events:
            if response.status >= 400 or "event-stream" not in response.content_type:
                await self._read(response)
                raise InvalidRequest(f"{self._route} does not stream", "stream")
            async for event in events:
                if sse.is_error(event):
                    raise self._route_error(sse.parse(event), None)
                if self._check.applies and (said := sse.parse(event)):
                    await self._check.read(said)
                rewrites = rewrites_all or (may_reason and "reasoning" in event)
                if not rewrites or (data := sse.parse(event)) is None:
                    yield event
                    continue
                each_alone = [[choice] for choice in self._rewrite(data)["choices"]]
                for number, choices in enumerate(each_alone or [[]], start=1):
                    yield sse.encode(data | {"choices": choices}, named=False)
                    if number % _COPIES_PER_TURN == 0:
                        await asyncio.sleep(0)

    def stream(self, batching: Batching) -> Stream[Any]:
        """Merge steps, or else events if a parser needs each step or logprobs may fill a chunk."""
        request, logprobs = self._request, self._body.get("logprobs")
        plain = self._route in (routes.COMPLETIONS, routes.CHAT) and not self._body.get("tools")
        small = len(request.prompts) == request.samples.n == 1
        small &= logprobs is None or logprobs is False
        if plain and small and self._engine.model.steps_may_merge and not batching.max_batch_size:
            return MergedSteps(self.events(), self._scope)
        return JoinedEvents(self.events(), merge=not batching.max_batch_size)

    def _rewrite(self, body: dict[str, Any]) -> dict[str, Any]:
        """Add to a chat or a completion, whole or one event, what podllm adds to the route."""
        plan, choices, streams = self._request.samples, body["choices"], self._body.get("stream")
        for choice in choices:
            message = choice.get("message") or choice.get("delta") or {}
            if message.get("reasoning") is not None:
                message["reasoning_content"] = message["reasoning"]
            if self._request.calls_function:
                if calls := message.pop("tool_calls", None):
                    message["function_call"] = calls[0].get("function")
                if choice.get("finish_reason") == "tool_calls":
                    choice["finish_reason"] = "function_call"
        if plan.selects:
            choices.sort(key=lambda choice: choice["index"])
            firsts = range(0, len(choices), plan.generated)
            best = [plan.best(choices[at : at + plan.generated], _logprobs) for at in firsts]
            hidden = {"logprobs": None} if self._request.hides_logprobs else {}
            body["choices"] = [one | hidden | {"index": at} for at, one in enumerate(chain(*best))]
        elif (n := plan.copies) > 1:
            if not streams:
                check_result_size(len(strict_json.dumps_plain(choices)) * n, self._max_bytes)
            body["choices"] = [c | {"index": c["index"] * n + i} for c in choices for i in range(n)]
            # In a stream, the usage beside a choice is that choice's alone.
            if (usage := body.get("usage")) and not (streams and choices):
                usage["completion_tokens"] *= n
                usage["total_tokens"] = usage["prompt_tokens"] + usage["completion_tokens"]
        return body

    def _send(self) -> AbstractAsyncContextManager[Response]:
        current_job.set(self._scope)
        return self._engine.call(routes.OFFERED[self._route], self._route, self._body)

    async def _read(self, response: Response) -> bytes:
        content = b"".join([piece async for piece in response.body])
        if response.status >= 400:
            raise self._route_error(content, response.status)
        return content

    def _route_error(self, body: object, status: int | None) -> PodllmError:
        """Classify a route's error, by its status, as the caller's or the server's."""
        error, model = read_error(body), self._engine.model
        code = status or error.code
        callers_fault = (400 <= code < 500 and code not in (408, 429)) or code == 501
        if not callers_fault:
            return ServerError(error.message, error.param, code)
        if error.message.startswith(_NO_ROOM) and 0 not in map(self._body.get, LENGTHS):
            return limits.too_long(self._request.prompt_field, f"{model.context:,}", model)
        if _TOO_LONG.search(error.message[:300]):
            return InvalidRequest(limits.context_length_message(error.message, model), error.param)
        return InvalidRequest(error.message, error.param, 400 if code == 501 else code)


def _prompt_logprobs_counter(body: dict[str, Any], max_bytes: int) -> Callable[[int], None]:
    """A method would make a cycle, which keeps the whole job until a full collection."""
    name, total = "echo" if body.get("prompt_logprobs") is None else "prompt_logprobs", 0

    def count(more: int) -> None:
        nonlocal total
        total += more
        limits.check_prompt_logprobs(name, total, max_bytes)

    return count


def _logprobs(choice: dict[str, Any]) -> list[float]:
    given = choice.get("logprobs") or {}
    each = given.get("token_logprobs") or [token["logprob"] for token in given.get("content") or ()]
    return [logprob for logprob in each if logprob is not None]  # An echo's first token has none.


def _find_model(entries: list[dict[str, Any]], model_id: str) -> dict[str, Any]:
    for entry in entries:
        if routes.tidy(entry["id"]) == routes.tidy(model_id):  # A folder's path may be the id.
            return entry
    served = ", ".join(entry["id"] for entry in entries)
    raise InvalidRequest(f"There is no model {show(model_id)}. These are: {served}", "model", 404)
