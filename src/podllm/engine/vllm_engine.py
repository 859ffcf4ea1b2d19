"""The `Engine` that real vLLM is."""

import asyncio
import itertools
from argparse import Namespace
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from typing import Any

from prometheus_client import generate_latest
from pydantic import ValidationError
from vllm import SamplingParams
from vllm.entrypoints.generate.beam_search.utils import BeamSearchSequence
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.renderers import TokenizeParams
from vllm.renderers.inputs.preprocess import extract_prompt_components, parse_model_prompt

from podllm.config import Settings
from podllm.engine import caches, convert
from podllm.engine.app import AppBuilder, describe_model
from podllm.engine.asgi import call_app
from podllm.engine.beams import beam_search
from podllm.engine.failures import job_failure, start_failure
from podllm.engine.health import Health
from podllm.engine.media import guard_media
from podllm.engine.options.minference import apply_minference
from podllm.engine.shared_llm import SharedLLM
from podllm.errors import InvalidRequest, ServerError
from podllm.jobs import limits
from podllm.jobs.delta import Delta
from podllm.jobs.engine_protocol import Conversation, ModelFacts, Prompt, Rendered, Response
from podllm.jobs.sampling import Sampling

_MESSAGES_READ_INLINE = 100


class VllmEngine:
    model: ModelFacts

    def __init__(
        self,
        llm: SharedLLM,
        args: Namespace,
        settings: Settings,
        health: Health,
        builder: AppBuilder,
    ) -> None:
        self._settings = settings
        self._llm = llm
        self._args = args
        self._health = health
        self._builder = builder
        self._lifetime = AsyncExitStack()
        self._request_ids = map("podllm-{}".format, itertools.count())
        self._defaults = llm.model_config.get_diff_sampling_param()
        self.wait_broken = health.wait_broken

    async def start(self) -> None:
        downloads = guard_media(self._args.allowed_media_domains)
        self._lifetime.push_async_callback(downloads.close)
        try:
            await self._llm.reset_mm_cache()
            await apply_minference(self._llm, self._args, self._settings.model_name)
            self._app = await self._builder.open(self._llm, self._lifetime)
        except Exception as error:
            raise start_failure(f"{type(error).__name__}: {error}") from error
        self.model = describe_model(self._llm, self._app)
        self._llm._run_output_handler()  # Else only the first request would start it.
        self._lifetime.callback(asyncio.create_task(self._health.watch(self._llm)).cancel)
        caches.save_in_background(self._settings)

    async def stop(self) -> None:
        await self._lifetime.aclose()

    def metrics(self) -> str:
        return generate_latest().decode()

    @asynccontextmanager
    async def call(self, method: str, route: str, body: dict[str, Any]) -> AsyncIterator[Response]:
        try:
            async with call_app(self._app, method, route, body) as response:
                yield response
        except ServerError as error:
            raise self._health.check(self._llm) or error from None

    async def render(self, prompt: Prompt, keep_last: int | None) -> Rendered:
        field = "messages" if isinstance(prompt, Conversation) else "prompt"
        truncation = {"truncate_prompt_tokens": keep_last, "truncation_side": keep_last and "left"}
        try:
            if isinstance(prompt, Conversation):
                rendered = await self._render_chat(prompt, truncation)
            else:
                (rendered,) = await self._llm.renderer.render_cmpl_async(
                    [parse_model_prompt(self._llm.model_config, prompt)],
                    TokenizeParams(max_total_tokens=self.model.context, **truncation),
                )
        except Exception as error:
            if getattr(error, "parameter", None) in ("input_tokens", "input_text"):
                raise limits.too_long(field, f"over {self.model.context:,}", self.model) from None
            raise job_failure(error, field) from error
        token_ids = extract_prompt_components(self._llm.model_config, rendered).token_ids
        if not token_ids:
            raise InvalidRequest(f"{field} has no tokens", field)
        return Rendered(token_ids, rendered)

    async def _render_chat(self, chat: Conversation, truncation: dict[str, Any]) -> Any:
        def read() -> Any:
            return ChatCompletionRequest(
                messages=chat.messages, chat_template_kwargs=chat.template_values, **truncation
            )

        try:
            short = len(chat.messages) <= _MESSAGES_READ_INLINE
            request = read() if short else await asyncio.to_thread(read)
        except ValidationError as error:
            position = error.errors()[0]["loc"][1:2]
            raise InvalidRequest(
                f"messages{list(position)} is not a message in OpenAI's form: a role, and a "
                "content that is a text or a list of parts",
                "messages",
            ) from None
        result = await self._app.state.online_renderer.render_chat(request)
        if not isinstance(result, tuple):
            raise InvalidRequest(result.error.message, "messages")
        _, (rendered,) = result
        return rendered

    async def generate(
        self, prompt: Rendered, sampling: Sampling, adapter: str | None, *, stream: bool
    ) -> AsyncGenerator[Delta, None]:
        lora = self._app.state.openai_serving_models.lora_requests[adapter] if adapter else None
        try:
            if sampling.use_beam_search:
                for delta in await self._search(prompt, sampling, lora):
                    yield delta
                return
            params = convert.to_sampling_params(sampling, self._defaults, stream=stream)
            request_id = next(self._request_ids)
            outputs = self._llm.generate(prompt.payload, params, request_id, lora_request=lora)
            prompt_told = False
            async with aclosing(outputs):
                async for output in outputs:
                    for sample in output.outputs:
                        delta = convert.to_delta(sample, sampling)
                        if sample.index == 0 and not prompt_told:
                            prompt_told = True
                            convert.add_prompt_facts(delta, output, sampling)
                        yield delta
        except Exception as error:
            field = "structured_outputs" if sampling.structured_outputs else None
            failure = job_failure(error, getattr(error, "parameter", None) or field)
            raise self._health.check(self._llm) or failure from error

    async def _search(self, prompt: Rendered, sampling: Sampling, lora: Any) -> list[Delta]:
        params = SamplingParams(
            max_tokens=1,
            temperature=0,
            logprobs=max(2 * sampling.width, sampling.logprobs or 0),
            detokenize=bool(sampling.logprobs),
        )

        async def next_tokens(token_ids: list[int]) -> Any:
            tokens = [*prompt.token_ids, *token_ids]
            longer = BeamSearchSequence(prompt.payload, tokens, []).get_prompt()
            steps = self._llm.generate(longer, params, next(self._request_ids), lora_request=lora)
            (sample,) = [output async for output in steps][-1].outputs
            if not sample.logprobs:
                raise ServerError("The engine gave up on this prompt.")
            return sample.logprobs[0]

        end_tokens = set() if sampling.ignore_eos else self._end_tokens()
        deltas = []
        for index, beam in enumerate(await beam_search(next_tokens, sampling, end_tokens)):
            text = ""
            if sampling.detokenize:
                shown = beam.token_ids[:-1] if beam.ended else beam.token_ids
                text = self._continuation(prompt, shown, sampling.skip_special_tokens)
            lists = convert.logprob_lists(beam.token_ids, beam.positions, sampling)
            lists["token_ids"] = beam.token_ids
            reason = "stop" if beam.ended else "length"
            deltas.append(Delta(index, text, len(beam.token_ids), lists, reason))
        return deltas

    def _end_tokens(self) -> set[int]:
        own = self._llm.model_config.try_get_generation_config().get("eos_token_id") or []
        return {self._llm.renderer.get_eos_token_id(), *([own] if isinstance(own, int) else own)}

    def _continuation(self, prompt: Rendered, token_ids: list[int], skip_special: bool) -> str:
        """Decoded after the prompt's end, or some tokenizers would drop the leading space."""
        tokenizer, tail = self._llm.renderer.get_tokenizer(), list(prompt.token_ids[-4:])
        before = tokenizer.decode(tail, skip_special_tokens=skip_special)
        return str(tokenizer.decode(tail + token_ids, skip_special_tokens=skip_special))[
            len(before) :
        ]
