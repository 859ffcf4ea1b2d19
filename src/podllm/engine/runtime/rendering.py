"""Turns a native job's prompt into the engine's input, as vLLM's own routes would."""

from typing import Any

from pydantic import ValidationError
from vllm import SamplingParams
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.renderers import TokenizeParams
from vllm.renderers.inputs.preprocess import extract_prompt_components, parse_model_prompt

from podllm.engine.patches.reasoning import parse_reasoning, reasoning_options
from podllm.engine.runtime.failures import job_failure
from podllm.engine.runtime.image_tokens import TooManyImageTokens
from podllm.errors import InvalidRequest
from podllm.jobs import limits
from podllm.jobs.engine_protocol import Conversation, ModelInfo, Prompt, Rendered
from podllm.system.threads import compute

_MESSAGES_READ_INLINE = 100


class Renderer:
    def __init__(self, app_state: Any, model: ModelInfo) -> None:
        self._state = app_state
        self._online = app_state.online_renderer
        self._model = model

    async def render(self, prompt: Prompt, keep_last: int | None) -> Rendered:
        field = "messages" if isinstance(prompt, Conversation) else "prompt"
        config, context = self._online.model_config, self._model.context
        options = {"truncate_prompt_tokens": keep_last, "truncation_side": keep_last and "left"}
        chat = None
        try:
            if isinstance(prompt, Conversation):
                engine_input, chat = await self._render_chat(prompt, options)
            else:
                (engine_input,) = await self._online.renderer.render_cmpl_async(
                    [parse_model_prompt(config, prompt)],
                    TokenizeParams(max_total_tokens=context, **options),
                )
        except TooManyImageTokens as error:
            message = limits.context_length_message(error.args[0], self._model)
            raise InvalidRequest(message, field) from None
        except Exception as error:
            if getattr(error, "parameter", None) in ("input_tokens", "input_text"):
                raise limits.too_long(field, f"over {context:,}", self._model) from None
            raise job_failure(error, field) from error
        token_ids = extract_prompt_components(config, engine_input).token_ids
        if not token_ids:
            raise InvalidRequest(f"{field} has no tokens", field)
        return Rendered(token_ids, engine_input, chat)

    def place_constraint(self, prompt: Rendered, params: SamplingParams) -> dict[str, Any]:
        """Have a schema bind a chat's answer but not its reasoning, and a raw prompt's every token.

        Returns options for `generate`.
        """
        request, serving = prompt.chat, self._state.openai_serving_chat
        if request is None or serving.parser_cls is None:
            return {}
        if self._online.use_harmony:
            request.structured_outputs = params.structured_outputs
            self._online.adjust_harmony_request(request)
            params.structured_outputs = request.extract_structured_outputs()
        return reasoning_options(serving, request, prompt.token_ids)

    def split_reasoning(self, prompt: Rendered, sample: Any) -> dict[str, str]:
        """Split a whole answer into `reasoning` and `content`, if it has any reasoning."""
        reasoning, content = self.parse(prompt, sample)
        return {} if reasoning is None else {"reasoning": reasoning, "content": content or ""}

    def parse(self, prompt: Rendered, sample: Any) -> tuple[str | None, str | None]:
        """Return a whole answer's reasoning and content. Without a parser, both are None."""
        if (request := prompt.chat) is None or not sample.text:
            return None, None
        serving = self._state.openai_serving_chat
        if serving.parser_cls is None or serving.parser_cls.reasoning_parser_cls is None:
            return None, None
        return parse_reasoning(serving, request, sample)

    async def _render_chat(self, chat: Conversation, options: dict[str, Any]) -> tuple[Any, Any]:
        """Return the engine's input, and the `ChatCompletionRequest` that it came from."""
        if self._online.use_harmony:
            options = _harmony_options(chat, options)
        else:
            options = options | {"chat_template_kwargs": chat.template_values}

        def read() -> Any:
            return ChatCompletionRequest(messages=chat.messages, **options)

        try:
            short = len(chat.messages) <= _MESSAGES_READ_INLINE
            request = read() if short else await compute(read)
        except ValidationError as error:
            fault = error.errors()[0]
            if fault["loc"][:1] != ("messages",):
                raise InvalidRequest(f"{list(fault['loc'])}: {fault['msg']}", "messages") from None
            raise InvalidRequest(
                f"messages{list(fault['loc'][1:2])} is not a message in OpenAI's form: a role, and "
                "a content that is a text or a list of parts",
                "messages",
            ) from None
        result = await self._online.render_chat(request)
        if not isinstance(result, tuple):
            raise InvalidRequest(result.error.message, "messages")
        _, (engine_input,) = result
        return engine_input, request


def _harmony_options(chat: Conversation, options: dict[str, Any]) -> dict[str, Any]:
    """Return gpt-oss's options. It has no chat template, and vLLM would not truncate for it."""
    values = chat.template_values or {}
    if options["truncate_prompt_tokens"]:
        name = "truncate_prompt_tokens"
        raise InvalidRequest(f"{name} cannot be applied to this model's conversations", name)
    if values.keys() - {"reasoning_effort"}:
        name = "chat_template_kwargs"
        raise InvalidRequest(f"This model's {name} may hold only reasoning_effort", name)
    return values
