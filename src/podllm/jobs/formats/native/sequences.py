"""Runs a native request's prompts on the engine."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import aclosing
from dataclasses import replace

from podllm.config import Settings
from podllm.errors import InvalidRequest, ServerError
from podllm.jobs import limits
from podllm.jobs.engine_protocol import (
    Conversation,
    Delta,
    Engine,
    JobScope,
    Prompt,
    Rendered,
    current_job,
)
from podllm.jobs.formats.native.input import NativeRequest, check_vocabulary
from podllm.jobs.sampling import GREEDY_BELOW, Sampling
from podllm.system.tasks import task_group

_MOST_COPIES_STREAMED = 64  # Copying each token thousands of times would hold up other jobs.
_RENDERS_AT_ONCE = 4  # All jobs share one tokenizer thread.


class Sequences:
    """Gives `emit` each choice's deltas, indexed by prompt position times `n` plus sample."""

    def __init__(self, request: NativeRequest, engine: Engine, settings: Settings) -> None:
        self.input_tokens = [0] * len(request.prompts)
        self.total_input_tokens = 0
        self.warnings = list(request.warnings)
        self.scope = JobScope(
            parses_reasoning=request.own.return_token_ids and not request.own.stream
        )
        self._request = request
        self._engine = engine
        self._max_result_bytes = settings.max_result_bytes
        self._default_length = settings.default_max_tokens
        self._render_turns = asyncio.Semaphore(_RENDERS_AT_ONCE)
        self._warned_of_length = False

        asked = request.sampling
        temperature_given = "temperature" in asked.model_fields_set
        temperature = asked.temperature if temperature_given else engine.model.default_temperature
        greedy = temperature < GREEDY_BELOW and not asked.use_beam_search
        self._copies = greedy or asked.max_tokens == 0
        self._best_of = not self._copies and not asked.use_beam_search and asked.width > asked.n
        many_copies = self._copies and asked.n > _MOST_COPIES_STREAMED
        self.whole = self._best_of or asked.use_beam_search or many_copies
        """Whether an answer is sent only at its end."""
        self.list_names = _list_names(request)
        """The fields of a choice with an entry per token that the caller asked for."""

    async def run(self, emit: Callable[[Delta], None]) -> None:
        self._emit = emit
        current_job.set(self.scope)
        prompts = self._request.prompts
        if len(prompts) == 1:
            await self._answer(0, *await self._prepare(prompts[0]))
            return
        waiting = enumerate(prompts)
        async with task_group() as tasks:
            for _ in range(min(len(prompts), self._engine.model.max_sequences)):
                tasks.create_task(self._answer_each(waiting))

    async def _answer_each(self, waiting: Iterator[tuple[int, Prompt]]) -> None:
        n = self._request.sampling.n
        for position, prompt in waiting:
            try:
                async with self._render_turns:
                    rendered, sampling = await self._prepare(prompt)
            except InvalidRequest as error:
                for index in range(position * n, (position + 1) * n):
                    self._emit(Delta(index, finish_reason="error", error=error))
                await asyncio.sleep(0)  # A long run of refusals must not hold the loop.
            else:
                await self._answer(position, rendered, sampling)

    async def _prepare(self, prompt: Prompt) -> tuple[Rendered, Sampling]:
        model, asked = self._engine.model, self._request.sampling
        field = self._request.own.prompt_field
        if not prompt:
            raise InvalidRequest("prompt is empty", field)
        if isinstance(prompt, list):
            check_vocabulary(field, prompt, model)
        keep_last = asked.truncate_prompt_tokens
        if keep_last == -1:
            answer = asked.max_tokens or min(self._default_length, model.context // 2)
            keep_last = max(1, model.context - answer)
        keep_last = keep_last and min(keep_last, model.context - 1)
        content = prompt.messages if isinstance(prompt, Conversation) else prompt
        limits.check_could_fit(field, content, model, keep_last)
        rendered = await self._engine.render(prompt, keep_last)
        if asked.prompt_logprobs is not None:
            count = len(rendered.token_ids) * (asked.prompt_logprobs + 1)
            limits.check_prompt_logprobs("prompt_logprobs", count, self._max_result_bytes)
        return rendered, self._fit(len(rendered.token_ids))

    def _fit(self, prompt_tokens: int) -> Sampling:
        """What to ask of the engine for a prompt of this length."""
        model, asked = self._engine.model, self._request.sampling
        room = model.context - prompt_tokens
        if room < 1:
            raise limits.too_long(self._request.own.prompt_field, f"{prompt_tokens:,}", model)
        room = min(room, model.output_cap or room)
        if asked.min_tokens > room:
            raise InvalidRequest(
                f"min_tokens is {asked.min_tokens}, and there is room for only {room} tokens",
                "min_tokens",
            )
        if asked.max_tokens is None:
            length = max(self._default_length, asked.min_tokens)
        else:
            length = max(asked.max_tokens, 1)  # The engine scores a prompt only on its way to one.
            if length > room and not self._warned_of_length:
                self._warned_of_length = True
                self.warnings.append(
                    f"max_tokens was lowered from {length} to {room}, the most that fits."
                )
        changes: dict[str, object] = {"max_tokens": min(length, room)}
        if self._copies:
            changes |= {"n": 1, "best_of": None}
        if self._best_of:
            changes |= {"n": asked.width, "best_of": None}
        if asked.logprobs is None and (self._best_of or asked.logprob_token_ids):
            changes["logprobs"] = 0
        return asked.model_copy(update=changes)

    async def _answer(self, position: int, rendered: Rendered, sampling: Sampling) -> None:
        request = self._request
        self.input_tokens[position] = len(rendered.token_ids)
        self.total_input_tokens += len(rendered.token_ids)
        stream = request.own.stream and not self.whole
        deltas = self._engine.generate(rendered, sampling, request.adapter, stream=stream)
        async with aclosing(deltas):
            if not self._best_of:
                async for delta in deltas:
                    self._forward(position, delta)
                return
            samples = [delta async for delta in deltas]
        # The prompt's logprobs come with sample 0, which may not be among the best.
        first = min(samples, key=lambda sample: sample.index)
        of_prompt = {k: v for k, v in first.lists.items() if k.startswith("prompt_")}
        for rank, sample in enumerate(_likeliest(samples)[: request.sampling.n]):
            sample.cached_tokens = first.cached_tokens
            sample.attention_density = first.attention_density
            self._forward(position, replace(sample, index=rank, lists=sample.lists | of_prompt))

    def _forward(self, position: int, delta: Delta) -> None:
        asked = self._request.sampling
        if delta.finish_reason in ("error", "abort"):
            failure = delta.error or ServerError("The engine gave up on this prompt.")
            if len(self._request.prompts) == 1:
                raise failure
            delta.finish_reason, delta.error = "error", failure
        elif asked.max_tokens == 0:
            lists = {k: v if k.startswith("prompt_") else [] for k, v in delta.lists.items()}
            delta = replace(delta, text="", tokens=0, lists=lists, finish_reason="length")
        for sample in range(asked.n) if self._copies else [delta.index]:
            lists = {
                name: values
                for name, values in delta.lists.items()
                if name in self.list_names or (sample == 0 and name.startswith("prompt_"))
            }
            index, cached = position * asked.n + sample, 0 if sample else delta.cached_tokens
            self._emit(replace(delta, index=index, lists=lists, cached_tokens=cached))


def _list_names(request: NativeRequest) -> list[str]:
    asked = request.sampling
    if asked.logprobs or asked.logprob_token_ids:
        return ["token_ids", "logprobs", "top_logprobs"]
    if asked.logprobs == 0:
        return ["token_ids", "logprobs"]
    return ["token_ids"] if request.own.return_token_ids or not asked.detokenize else []


def _likeliest(samples: list[Delta]) -> list[Delta]:
    return sorted(samples, key=lambda one: -sum(one.lists.get("logprobs") or [-float("inf")]))
