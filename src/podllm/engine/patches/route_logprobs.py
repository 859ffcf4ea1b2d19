"""Has vLLM's routes lay out a long answer's logprobs in a thread, and not on the event loop."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from functools import partial
from typing import Any

import msgspec
from fastapi.responses import JSONResponse
from vllm.entrypoints.openai.chat_completion import api_router as chat_route
from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat as Chat
from vllm.entrypoints.openai.completion import api_router as completion_route
from vllm.entrypoints.openai.completion.serving import OpenAIServingCompletion as Completion
from vllm.entrypoints.openai.responses import api_router as responses_route
from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses as Responses

from podllm.system import strict_json
from podllm.system.patching import require
from podllm.system.threads import compute

require(
    "write many logprobs beside other jobs",
    lambda: (
        Chat.chat_completion_full_generator,
        Completion.create_completion,
        Completion.request_output_to_completion_response,
        Responses.responses_full_generator,
        (chat_route.JSONResponse, completion_route.JSONResponse, responses_route.JSONResponse),
    ),
)
_vllm_chat = Chat.chat_completion_full_generator
_vllm_completion = Completion.create_completion
_vllm_completion_body = Completion.request_output_to_completion_response
_vllm_response = Responses.responses_full_generator

_TOKENS_LAID_OUT_INLINE = 100


class _QuickJSONResponse(JSONResponse):
    def render(self, content: Any) -> bytes:
        return strict_json.dumps_plain(content)


def lay_out_logprobs_in_a_thread() -> None:
    Chat.chat_completion_full_generator = _chat
    Completion.create_completion = _completion
    Completion.request_output_to_completion_response = _completion_body
    Responses.responses_full_generator = _response
    for route in (chat_route, completion_route, responses_route):
        vars(route)["JSONResponse"] = _QuickJSONResponse


async def _chat(serving: Any, request: Any, outputs: Any, *args: Any, **kwargs: Any) -> Any:
    ended = [output async for output in outputs][-1:]
    body = partial(_vllm_chat, serving, request, _replayed(ended), *args, **kwargs)
    if not _has_many(ended):
        return await body()
    return await compute(lambda: _encoded(asyncio.run(body())))  # It has nothing left to wait for.


async def _response(
    serving: Any, request: Any, params: Any, steps: Any, context: Any, *args: Any, **kwargs: Any
) -> Any:
    body = partial(_vllm_response, serving, request, params, steps, context, *args, **kwargs)
    # A stored answer and a tool's session belong to this loop.
    if not request.is_include_output_logprobs() or request.store or serving.tool_server:
        return await body()
    async for _ in steps:  # The context gathers them.
        pass
    if context.num_output_tokens <= _TOKENS_LAID_OUT_INLINE:
        return await body()
    return await compute(lambda: asyncio.run(body()))


def _completion_body(serving: Any, outputs: Any, request: Any, *args: Any) -> Any:
    """This one cannot wait for a thread, so it leaves the work to `_completion`."""
    body = partial(_vllm_completion_body, serving, outputs, request, *args)
    return body if not request.stream and _has_many(outputs) else body()


async def _completion(serving: Any, *args: Any, **kwargs: Any) -> Any:
    answer = await _vllm_completion(serving, *args, **kwargs)
    return await compute(lambda: _encoded(answer())) if isinstance(answer, partial) else answer


def _encoded(answer: Any) -> Any:
    """The route calls `model_dump` on the loop, which would copy every logprob into a dict."""
    if not hasattr(answer, "choices"):  # An error.
        return answer
    text, shell = msgspec.Raw(answer.model_dump_json()), answer.model_construct()
    vars(shell)["model_dump"] = lambda **_: text
    return shell


def _has_many(outputs: Iterable[Any]) -> bool:
    tokens = sum(
        len(sample.logprobs or ()) + len(output.prompt_logprobs or ())
        for output in outputs
        for sample in output.outputs
    )
    return tokens > _TOKENS_LAID_OUT_INLINE


async def _replayed(outputs: Iterable[Any]) -> AsyncIterator[Any]:
    for output in outputs:
        yield output
