"""What an OpenAI route answers: one body, or a stream of events."""

import asyncio
import re
from collections.abc import AsyncGenerator
from contextlib import AbstractAsyncContextManager, aclosing
from typing import Any

from podllm.config import Settings
from podllm.errors import InvalidRequest, PodllmError, ServerError, read_error
from podllm.fields.casts import show
from podllm.jobs import limits, routes, sse
from podllm.jobs.engine_protocol import Engine, JobScope, Response, current_job
from podllm.jobs.formats.native.input import Batching
from podllm.jobs.formats.openai.functions import function_call_events, to_function_call
from podllm.jobs.formats.openai.parameters import LENGTHS
from podllm.jobs.formats.openai.request import RouteCall
from podllm.jobs.formats.openai.samples import Copies
from podllm.jobs.formats.openai.stream import JoinedEvents, MergedSteps
from podllm.jobs.service import check_result_size
from podllm.jobs.stream import Stream
from podllm.system import strict_json
from podllm.system.threads import read_json

_LEAST_LOGPROB_BYTES = {routes.CHAT: 50, routes.RESPONSES: 50, routes.COMPLETIONS: 20}
# In JSON a quote inside a text is escaped, so this matches only the key.
_REASONING = re.compile(r'"reasoning":("[^"\\]*(?:\\.[^"\\]*)*")')
# vLLM's ways to say that a prompt does not fit. The last is for one that fills the context.
_TOO_LONG = re.compile("maximum (context|model) length|exceeds the max_model_len")
_NO_ROOM = "max_tokens must be at least 1, got 0"


class OpenAIAnswer:
    """Has one of vLLM's routes answer a job."""

    def __init__(self, call: RouteCall, engine: Engine, settings: Settings) -> None:
        self._call = call
        self._engine = engine
        self._max_bytes = settings.max_result_bytes
        self._scope = JobScope(scoring=self._count_prompt_logprobs)
        self.usage = self._scope.usage_so_far
        self._prompt_logprobs = 0

    async def whole(self) -> Any:
        """Gives up as soon as the answers that the route is gathering cannot fit the result."""
        call, least_bytes = self._call, 0

        def gathered(tokens: int, logprobs: int) -> None:
            nonlocal least_bytes
            least_bytes += tokens + _LEAST_LOGPROB_BYTES.get(call.route, 0) * logprobs
            if least_bytes > self._max_bytes and not giving_up.expired():
                giving_up.reschedule(0)

        # A beam search's logprobs are its own, and no part of the result.
        self._scope.gathered = None if call.body.get("use_beam_search") else gathered
        try:
            async with asyncio.timeout(None) as giving_up, self._send() as response:
                content = await self._read(response)
        except TimeoutError:
            check_result_size(least_bytes, self._max_bytes)
            raise
        finally:
            self._scope.gathered = None
        if "json" in response.content_type:
            return self._completed(await read_json(content))
        if response.content_type.startswith("text/") or not content:
            return content.decode(errors="replace")
        message = "A job's output is JSON, so it cannot carry raw bytes. Ask for base64."
        raise InvalidRequest(message, "encoding_format")

    def _completed(self, body: Any) -> Any:
        """The route's body, with what podllm adds to the route."""
        call = self._call
        if call.model_id:
            return _find_model(body["data"], call.model_id)
        if call.route in routes.AUDIO and call.body.get("response_format") == "text":
            return body["text"]  # vLLM accepts this format, and answers with JSON all the same.
        if call.route == routes.CHAT:
            for message in (choice["message"] for choice in body["choices"]):
                if message.get("reasoning") is not None:
                    message["reasoning_content"] = message["reasoning"]
        if call.calls_function:
            to_function_call(body)
        if isinstance(call.samples, Copies):
            size = len(strict_json.dumps_plain(body["choices"])) * call.samples.n
            check_result_size(size, self._max_bytes)
        if call.samples:
            call.samples.whole(body)
        return body

    def events(self) -> AsyncGenerator[str, None]:
        call, events = self._call, self._route_events()
        if call.calls_function:
            events = function_call_events(events)
        return call.samples.events(events) if isinstance(call.samples, Copies) else events

    async def _route_events(self) -> AsyncGenerator[str, None]:
        may_reason = self._call.route == routes.CHAT and not self._engine.model.steps_may_merge
        async with self._send() as response:
            if response.status >= 400 or "event-stream" not in response.content_type:
                await self._read(response)
                raise InvalidRequest(f"{self._call.route} does not stream", "stream")
            async with aclosing(sse.split(response.body)) as events:
                async for event in events:
                    if sse.is_error(event):
                        raise self._route_error(sse.parse(event), None)
                    if may_reason and (found := _REASONING.search(event)):
                        end = found.end()
                        event = f'{event[:end]},"reasoning_content":{found[1]}{event[end:]}'
                    yield event

    def stream(self, batching: Batching) -> Stream[Any]:
        """Steps are merged unless a parser may misread them, or logprobs may overfill a chunk."""
        call, logprobs = self._call, self._call.body.get("logprobs")
        plain = call.route in (routes.COMPLETIONS, routes.CHAT) and not call.body.get("tools")
        small = call.sequences == 1 and (logprobs is None or logprobs is False)
        if plain and small and self._engine.model.steps_may_merge and not batching.max_batch_size:
            return MergedSteps(self.events(), self._scope)
        return JoinedEvents(self.events(), merge=not batching.max_batch_size)

    def _count_prompt_logprobs(self, count: int) -> None:
        self._prompt_logprobs += count
        name = "echo" if self._call.body.get("prompt_logprobs") is None else "prompt_logprobs"
        limits.check_prompt_logprobs(name, self._prompt_logprobs, self._max_bytes)

    def _send(self) -> AbstractAsyncContextManager[Response]:
        current_job.set(self._scope)
        return self._engine.call(self._call.method, self._call.route, self._call.body)

    async def _read(self, response: Response) -> bytes:
        content = b"".join([piece async for piece in response.body])
        if response.status >= 400:
            raise self._route_error(content, response.status)
        return content

    def _route_error(self, body: object, status: int | None) -> PodllmError:
        """vLLM has many names for its errors, where a job has two."""
        error, model = read_error(body), self._engine.model
        code = status or error.code
        callers_fault = (400 <= code < 500 and code not in (408, 429)) or code == 501
        if not callers_fault:
            return ServerError(error.message, error.param, code)
        if error.message.startswith(_NO_ROOM) and 0 not in map(self._call.body.get, LENGTHS):
            field = "messages" if "messages" in self._call.body else "prompt"
            return limits.too_long(field, f"{model.context:,}", model)
        if _TOO_LONG.search(error.message[:300]):
            return InvalidRequest(limits.context_length_message(error.message, model), error.param)
        return InvalidRequest(error.message, error.param, 400 if code == 501 else code)


def _find_model(entries: list[dict[str, Any]], model_id: str) -> dict[str, Any]:
    for entry in entries:
        if routes.tidy(entry["id"]) == routes.tidy(model_id):  # A folder's path may be the id.
            return entry
    served = ", ".join(entry["id"] for entry in entries)
    raise InvalidRequest(f"There is no model {show(model_id)}. These are: {served}", "model", 404)
