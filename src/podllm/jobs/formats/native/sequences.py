"""Runs a native request's prompts on the engine."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from podllm.config import Settings
from podllm.errors import InvalidRequest, ServerError
from podllm.jobs import limits
from podllm.jobs.engine_protocol import Conversation, Delta, Engine, JobScope, Rendered, current_job
from podllm.jobs.formats.native.request import NativeRequest
from podllm.jobs.sampling import Sampling
from podllm.system.tasks import task_group

Emit = Callable[[Delta], None]

_MOST_COPIES_STREAMED = 64  # Copying each token thousands of times would hold up other jobs.
_RENDERS_AT_ONCE = 4  # All jobs share one tokenizer thread.


class Sequences:
    """Gives `emit` each choice's deltas, indexed by prompt position times `n` plus sample."""

    def __init__(self, request: NativeRequest, engine: Engine, settings: Settings) -> None:
        own, plan = request.own, request.samples
        self._request, self._engine, self._settings = request, engine, settings
        self._render_turns = asyncio.Semaphore(_RENDERS_AT_ONCE)
        self.input_tokens = [0] * len(request.prompts)
        self.total_input_tokens = 0
        self.length_warning: str | None = None
        self.scope = JobScope(parses_reasoning=own.return_token_ids and not own.stream)
        comes_whole = plan.selects or plan.beams or plan.copies > _MOST_COPIES_STREAMED
        self.streams = own.stream and not comes_whole
        self.list_names = _list_names(request)
        """The fields of a choice with an entry per token that the caller asked for."""

    async def run(self, emit: Emit) -> None:
        """Answer every prompt. Storing `emit` would make a cycle that outlives the job."""
        current_job.set(self.scope)
        prompts = self._request.prompts
        if len(prompts) == 1:
            await self._generate(emit, 0, *await self._prepare(prompts[0]))
            return
        waiting = enumerate(prompts)
        async with task_group() as tasks:
            for _ in range(min(len(prompts), self._engine.model.max_sequences)):
                tasks.create_task(self._generate_each(emit, waiting))

    async def _generate_each(self, emit: Emit, waiting: Iterator[tuple[int, Any]]) -> None:
        n = self._request.samples.n
        for position, prompt in waiting:
            try:
                async with self._render_turns:
                    rendered, sampling = await self._prepare(prompt)
            except InvalidRequest as error:
                for index in range(position * n, (position + 1) * n):
                    emit(Delta(index, finish_reason="error", error=error))
                await asyncio.sleep(0)  # A long run of refusals must not hold the loop.
            else:
                await self._generate(emit, position, rendered, sampling)

    async def _prepare(self, prompt: Any) -> tuple[Rendered, Sampling]:
        """Check and render a prompt. Return it with what to ask of the engine for it."""
        request, asked, plan = self._request, self._request.sampling, self._request.samples
        if not prompt:
            raise InvalidRequest("prompt is empty", request.prompt_field)
        limits.check_prompt(prompt, request, self._engine.model)
        if request.own.is_chat:
            prompt = Conversation(prompt, request.own.chat_template_kwargs)
        rendered = await self._engine.render(prompt, request.keep_last)
        tokens = len(rendered.token_ids)
        if asked.prompt_logprobs is not None:
            count = tokens * (asked.prompt_logprobs + 1)
            limits.check_prompt_logprobs("prompt_logprobs", count, self._settings.max_result_bytes)
        changes = {"max_tokens": self._fit_length(tokens), "n": plan.generated, "best_of": None}
        if asked.logprobs is None and (plan.needs_logprobs or asked.logprob_token_ids):
            changes["logprobs"] = 0
        return rendered, asked.model_copy(update=changes)

    def _fit_length(self, prompt_tokens: int) -> int:
        model, asked = self._engine.model, self._request.sampling
        room = model.context - prompt_tokens
        if room < 1:
            raise limits.too_long(self._request.prompt_field, f"{prompt_tokens:,}", model)
        room = min(room, model.output_cap or room)
        if asked.min_tokens > room:
            message = f"min_tokens is {asked.min_tokens}, and there is room for only {room} tokens"
            raise InvalidRequest(message, "min_tokens")
        if asked.max_tokens is None:
            return min(max(self._settings.default_max_tokens, asked.min_tokens), room)
        if asked.max_tokens > room and not self.length_warning:
            lowered = f"max_tokens was lowered from {asked.max_tokens} to {room}"
            self.length_warning = f"{lowered}, the most that fits."
        return min(asked.max_tokens or 1, room)  # A prompt is scored only on the way to a token.

    async def _generate(
        self, emit: Emit, position: int, rendered: Rendered, sampling: Sampling
    ) -> None:
        plan, adapter = self._request.samples, self._request.adapter
        self.input_tokens[position] = len(rendered.token_ids)
        self.total_input_tokens += len(rendered.token_ids)
        deltas = self._engine.generate(rendered, sampling, adapter, stream=self.streams)
        async with aclosing(deltas):
            if not plan.selects:
                async for delta in deltas:
                    self._forward(emit, position, delta)
                return
            samples = [delta async for delta in deltas]
        # What is known of the prompt comes with sample 0, which may not be among the best.
        first = min(samples, key=lambda sample: sample.index)
        of_prompt = {k: v for k, v in first.lists.items() if k.startswith("prompt_")}
        for rank, sample in enumerate(plan.best(samples, lambda s: s.lists.get("logprobs", ()))):
            sample.cached_tokens = first.cached_tokens
            sample.attention_density = first.attention_density
            ranked = replace(sample, index=rank, lists=sample.lists | of_prompt)
            self._forward(emit, position, ranked)

    def _forward(self, emit: Emit, position: int, delta: Delta) -> None:
        plan = self._request.samples
        if delta.error or delta.finish_reason in ("error", "abort"):
            failure = delta.error or ServerError("The engine gave up on this prompt.")
            # A sample that ended and then broke its schema says nothing of the others.
            others_may_fit = delta.finish_reason == "stop" and plan.n > plan.copies
            if len(self._request.prompts) == 1 and not others_may_fit:
                raise failure
            delta.finish_reason, delta.error = "error", failure
        elif self._request.sampling.max_tokens == 0:
            lists = {k: v if k.startswith("prompt_") else [] for k, v in delta.lists.items()}
            delta = replace(delta, text="", tokens=0, lists=lists, finish_reason="length")
        for copy in range(plan.copies):
            sample = delta.index + copy
            one = replace(delta) if plan.copies > 1 else delta
            one.index = position * plan.n + sample
            one.cached_tokens = 0 if sample else delta.cached_tokens
            one.lists = {
                name: values
                for name, values in delta.lists.items()
                if name in self.list_names or (sample == 0 and name.startswith("prompt_"))
            }
            emit(one)


def _list_names(request: NativeRequest) -> list[str]:
    asked = request.sampling
    if asked.logprobs or asked.logprob_token_ids:
        return ["token_ids", "logprobs", "top_logprobs"]
    if asked.logprobs == 0:
        return ["token_ids", "logprobs"]
    return ["token_ids"] if request.own.return_token_ids or not asked.detokenize else []
