"""The `Engine` protocol, on real vLLM."""

import asyncio
import itertools
from argparse import Namespace
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from prometheus_client import generate_latest
from vllm import SamplingParams, envs
from vllm.entrypoints.generate.beam_search.utils import BeamSearchSequence

from podllm.config import Settings
from podllm.engine.lora.serving import start_adapters
from podllm.engine.patches.outputs import start_output_handler
from podllm.engine.runtime import convert
from podllm.engine.runtime.app import AppBuilder, describe_model
from podllm.engine.runtime.asgi import call_app
from podllm.engine.runtime.beams import beam_search
from podllm.engine.runtime.cache_salt import caller_salt
from podllm.engine.runtime.failures import job_failure
from podllm.engine.runtime.health import Health
from podllm.engine.runtime.media_loading import limit_media
from podllm.engine.runtime.media_processing import MediaProcessing
from podllm.engine.runtime.rendering import Renderer
from podllm.engine.runtime.shared_llm import SharedLLM
from podllm.engine.sparse.startup import start_sparse_attention
from podllm.errors import InvalidRequest, ServerError
from podllm.jobs.engine_protocol import Delta, ModelInfo, Prompt, Rendered, Response, current_job
from podllm.jobs.sampling import Sampling
from podllm.jobs.structured import schema_constraint


class VllmEngine:
    model: ModelInfo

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
        self.room = llm.room
        self.wait_broken = health.wait_broken

    async def start(self) -> None:
        downloads = limit_media(self._llm.model_config, self._settings.max_media_bytes)
        self._lifetime.push_async_callback(downloads.close)
        MediaProcessing(self._llm.renderer)
        await self._llm.reset_mm_cache()
        self._sparsity = await start_sparse_attention(self._llm)
        self._app = await self._builder.open(self._llm, self._lifetime)
        self._adapters = await start_adapters(self._llm, self._app, self._args, self._settings)
        self._lifetime.push_async_callback(self._adapters.close)
        self.model = describe_model(self._llm, self._app, self._builder.options)
        self.model = replace(self.model, loads_adapters=bool(self._settings.lora_sources))
        self._renderer = Renderer(self._app.state, self.model)
        envs.enable_envs_cache()  # Each request reads several. The engine does the same.
        start_output_handler(self._llm)
        self._lifetime.callback(asyncio.create_task(self._health.watch(self._llm)).cancel)

    async def stop(self) -> None:
        await self._lifetime.aclose()

    def metrics(self) -> str:
        return generate_latest().decode()

    @asynccontextmanager
    async def call(self, method: str, route: str, body: dict[str, Any]) -> AsyncIterator[Response]:
        caller_salt.set(body.get("cache_salt"))
        try:
            async with (
                self._adapters.use(body.get("model")),
                call_app(self._app, method, route, body) as response,
            ):
                yield response
        except ServerError as error:
            raise self._health.check(self._llm) or error from None

    async def render(self, prompt: Prompt, keep_last: int | None) -> Rendered:
        return await self._renderer.render(prompt, keep_last)

    async def generate(
        self, prompt: Rendered, sampling: Sampling, adapter: str | None, *, stream: bool
    ) -> AsyncGenerator[Delta, None]:
        caller_salt.set(sampling.cache_salt)
        in_use = AsyncExitStack()
        try:
            lora = await in_use.enter_async_context(self._adapters.use(adapter))
            if sampling.use_beam_search:
                for delta in await self._search(prompt, sampling, lora):
                    yield delta
                return
            params = convert.to_sampling_params(sampling, self._defaults, stream=stream)
            options: dict[str, Any] = {"lora_request": lora}
            if sampling.structured_outputs:
                options |= self._renderer.place_constraint(prompt, params)
            outputs = self._llm.generate(
                prompt.payload, params, next(self._request_ids), for_route=False, **options
            )
            has_prompt_fields = False
            schema, said = schema_constraint(sampling.structured_outputs), convert.WholeSamples()
            async with aclosing(outputs):
                async for output in outputs:
                    for sample in output.outputs:
                        delta = convert.to_delta(sample, sampling)
                        if schema and (whole := said.add(sample)):
                            if not sampling.detokenize:
                                whole.text = self._continuation(prompt, whole.token_ids[:-1], True)
                            delta.error = await self._misfit(schema, prompt, whole)
                        if current_job.get().parses_reasoning:
                            delta.parts = self._renderer.split_reasoning(prompt, sample)
                        if sample.index == 0 and not has_prompt_fields:
                            has_prompt_fields = True
                            await convert.add_prompt_fields(delta, output, sampling)
                            if self._sparsity:
                                tokens = len(prompt.token_ids), delta.cached_tokens
                                delta.attention_density = self._sparsity.density_of(*tokens)
                        yield delta
        except Exception as error:
            raise self._health.check(self._llm) or job_failure(error) from error
        finally:
            await in_use.aclose()

    async def validate(self, constraint: dict[str, Any], text: str) -> str | None:
        assert self._llm.constraints.validators, "vLLM has refused the constraint."
        return await self._llm.constraints.validators.validate(constraint, text)

    async def _misfit(self, schema: Any, prompt: Rendered, sample: Any) -> InvalidRequest | None:
        """Return the error of a whole sample whose content breaks its schema."""
        _, content = self._renderer.parse(prompt, sample)
        fault = await self.validate(schema, content or sample.text)
        return InvalidRequest(f"The answer {fault}", "structured_outputs") if fault else None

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
        """Decode tokens after the prompt's end, or some tokenizers would drop the leading space."""
        decode = partial(
            self._llm.renderer.get_tokenizer().decode, skip_special_tokens=skip_special
        )
        tail = list(prompt.token_ids[-4:])
        return str(decode(tail + token_ids))[len(decode(tail)) :]
