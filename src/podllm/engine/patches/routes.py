"""Keeps vLLM's routes from stalling the event loop with many prompts or many logprobs."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable
from functools import partial
from typing import Any

import msgspec
from fastapi.responses import JSONResponse
from vllm.entrypoints.openai.chat_completion import api_router as chat_route
from vllm.entrypoints.openai.completion import api_router as completion_route
from vllm.entrypoints.openai.responses import api_router as responses_route
from vllm.entrypoints.serve.tokenize import api_router as tokenize_route

from podllm.system import strict_json
from podllm.system.patching import wrap
from podllm.system.threads import compute

_PURPOSE = "answer a large request beside other jobs"
_MOST_TOKENS_INLINE = 100


def share_event_loop(state: Any) -> None:
    """Call it on the app's state, once that is initialised."""
    if chat := getattr(state, "openai_serving_chat", None):
        completion = state.openai_serving_completion
        wrap(chat, "chat_completion_full_generator", _chat, _PURPOSE)
        wrap(state.openai_serving_responses, "responses_full_generator", _response, _PURPOSE)
        wrap(completion, "request_output_to_completion_response", _completion_body, _PURPOSE)
        wrap(completion, "create_completion", _completion, _PURPOSE)
        wrap(completion, "_get_trace_headers", _after_a_turn, _PURPOSE)
    for route in (chat_route, completion_route, responses_route, tokenize_route):
        vars(route)["JSONResponse"] = _QuickJSONResponse


class _QuickJSONResponse(JSONResponse):
    def render(self, content: Any) -> bytes:
        return strict_json.dumps_plain(content)


async def _chat(original: Any, request: Any, outputs: Any, /, *args: Any, **kwargs: Any) -> Any:
    ended = [output async for output in outputs][-1:]
    body = original(request, _replayed(ended), *args, **kwargs)  # It has nothing left to wait for.
    return await (compute(_dumped, partial(asyncio.run, body)) if _has_many(ended) else body)


async def _response(
    original: Any, request: Any, params: Any, steps: Any, context: Any, /, *args: Any, **kwargs: Any
) -> Any:
    body = partial(original, request, params, steps, context, *args, **kwargs)
    # A stored answer and a tool's session belong to this loop.
    if request.is_include_output_logprobs() and not (
        request.store or original.__self__.tool_server
    ):
        async for _ in steps:  # The context gathers them.
            pass
        if context.num_output_tokens > _MOST_TOKENS_INLINE:
            return await compute(asyncio.run, body())
    return await body()


def _completion_body(original: Any, outputs: Any, request: Any, /, *args: Any, **kw: Any) -> Any:
    """This one cannot wait for a thread, so it leaves the work to `_completion`."""
    body = partial(original, outputs, request, *args, **kw)
    return body if not request.stream and _has_many(outputs) else body()


async def _completion(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    answer = await original(*args, **kwargs)
    return await compute(_dumped, answer) if isinstance(answer, partial) else answer


async def _after_a_turn(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """This is all that the route awaits between one prompt and the next."""
    await asyncio.sleep(0)
    return await original(*args, **kwargs)


def _dumped(make: Callable[[], Any]) -> Any:
    """Make an answer, and the dump that its route asks for. Other threads run between choices."""
    if choices := getattr(answer := make(), "choices", None):
        dump = answer.model_copy(update={"choices": []}).model_dump()
        dump["choices"] = [msgspec.Raw(strict_json.dumps_plain(c.model_dump())) for c in choices]
        usual = answer.model_copy().model_dump  # The answer's own would make a cycle.
        vars(answer)["model_dump"] = lambda *a, **kw: usual(*a, **kw) if a or kw else dump
    return answer


def _has_many(outputs: Iterable[Any]) -> bool:
    lists = ((one.logprobs, output.prompt_logprobs) for output in outputs for one in output.outputs)
    return sum(len(each or ()) for pair in lists for each in pair) > _MOST_TOKENS_INLINE


async def _replayed(outputs: Iterable[Any]) -> AsyncIterator[Any]:
    for output in outputs:
        yield output
