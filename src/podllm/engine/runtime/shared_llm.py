"""vLLM's engine, made safe to share. Native jobs and vLLM's own routes both come through here."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, nullcontext
from typing import Any

from vllm import SamplingParams
from vllm.engine.async_llm_engine import AsyncLLMEngine
from vllm.exceptions import VLLMValidationError
from vllm.renderers.inputs.preprocess import extract_prompt_len
from vllm.sampling_params import RequestOutputKind

from podllm.engine.patches.media_cache import keep_processed_media
from podllm.engine.patches.outputs import progress_of, redirect_outputs
from podllm.engine.patches.prompt_logprobs import decode_prompt_logprobs
from podllm.engine.patches.tokenizing import share_tokenizer
from podllm.engine.runtime.cache_salt import salted
from podllm.engine.runtime.failures import own_bug
from podllm.engine.runtime.fairness import AdapterSlots, BatchSlots
from podllm.engine.runtime.guards import check_params, check_seed
from podllm.engine.runtime.mailbox import Mailbox
from podllm.engine.structured.serving import Pools, constrained, constraint_failure
from podllm.errors import InvalidRequest
from podllm.jobs.engine_protocol import JobScope, current_job, current_trace
from podllm.jobs.room import Room
from podllm.system.patching import require

require(
    "check each request, and share the batch between jobs",
    lambda: (AsyncLLMEngine.add_request, AsyncLLMEngine.generate, AsyncLLMEngine.encode),
)

_SMALLEST_GROUP = 8


class SharedLLM(AsyncLLMEngine):  # type: ignore[misc]
    """Checks each request, gives it its turn in the batch, and routes its outputs to a mailbox."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.unfinished: set[Mailbox] = set()
        replicas = self.vllm_config.parallel_config.data_parallel_size
        batch_size = self.vllm_config.scheduler_config.max_num_seqs * replicas
        self.slots = BatchSlots(batch_size)
        cache_tokens = (self.vllm_config.cache_config.kv_cache_size_tokens or 0) * replicas
        self.room = Room(batch_size, cache_tokens, self.model_config.max_model_len)
        lora = self.vllm_config.lora_config
        self._adapter_slots = AdapterSlots(lora.max_loras if lora else 0, self.room.step_aside)
        self.constraints = Pools()
        share_tokenizer(self.renderer)
        keep_processed_media(self.renderer)

    def keep_batch_full(self) -> None:
        """Let a second batch wait in the engine, in place of keeping slots free for new jobs."""
        self.slots.capacity = 2 * self.room.batch_size
        self.room.queues_a_batch = True

    async def add_request(
        self, request_id: str, prompt: Any, params: Any, *args: Any, **kwargs: Any
    ) -> Mailbox:
        if isinstance(params, SamplingParams):
            check_params(params, self.vllm_config, self.renderer.tokenizer)
            _announce_scoring(prompt, params, self.model_config)
        if trace := current_trace.get():
            kwargs["trace_headers"] = trace
        collector = await super().add_request(request_id, salted(prompt), params, *args, **kwargs)
        mailbox = Mailbox(collector, _scope(), self.unfinished.discard)
        if isinstance(params, SamplingParams) and not collector.aggregate:
            mailbox.count_early(*progress_of(self, collector.request_id))
        self.unfinished.add(mailbox)
        redirect_outputs(collector, mailbox.put)
        return mailbox

    async def encode(self, *args: Any, **options: Any) -> AsyncGenerator[Any, None]:
        async with self._in_slots(1, options), aclosing(super().encode(*args, **options)) as steps:
            async for output in steps:
                yield output

    def generate(
        self,
        prompt: Any,
        sampling_params: SamplingParams,
        request_id: str,
        *,
        for_route: bool = True,
        **options: Any,
    ) -> AsyncGenerator[Any, None]:
        """With `for_route`, unstreamed samples come in one output, and a dead end is raised."""

        def start(params: SamplingParams) -> AsyncGenerator[Any, None]:
            if params.n <= _SMALLEST_GROUP:
                return self._generate(prompt, params, request_id, options)
            return self._in_groups(prompt, params, request_id, options, gather=for_route)

        if sampling_params.structured_outputs and not options.get("reasoning_parser_kwargs"):
            # A chat that may reason brings these. A raw prompt is bound from its first token.
            options.setdefault("reasoning_ended", True)
        if sampling_params.structured_outputs is None or self.constraints.grammars is None:
            steps = start(sampling_params)
        else:
            steps = constrained(self.constraints.grammars, sampling_params, id(_scope()), start)
        return _with_route_errors(steps, sampling_params) if for_route else steps

    async def _generate(
        self, prompt: Any, params: SamplingParams, request_id: str, options: dict[str, Any]
    ) -> AsyncGenerator[Any, None]:
        async with (
            self._in_slots(params.n, options),
            aclosing(super().generate(prompt, params, request_id, **options)) as steps,
        ):
            async for output in steps:
                await decode_prompt_logprobs(output)
                yield output

    async def _in_groups(
        self,
        prompt: Any,
        params: SamplingParams,
        request_id: str,
        options: dict[str, Any],
        gather: bool,
    ) -> AsyncGenerator[Any, None]:
        """Many samples, as many at a time as there are free slots."""
        check_seed(params)
        streams = params.output_kind == RequestOutputKind.DELTA
        gather = gather and not streams
        gathered, first = [], 0
        while first < params.n:
            group = params.clone()
            group.n = min(max(self.slots.free, _SMALLEST_GROUP), params.n - first)
            if params.seed is not None:
                group.seed = params.seed + first  # vLLM seeds sample i with seed + i.
            if not streams:
                group.output_kind = RequestOutputKind.FINAL_ONLY
            async with aclosing(self._generate(prompt, group, request_id, dict(options))) as steps:
                async for output in steps:
                    for sample in output.outputs:
                        sample.index += first
                    output.finished &= first + group.n == params.n
                    if gather:
                        gathered += output.outputs
                        output.outputs = gathered
                    if output.finished or not gather:
                        yield output
            first += group.n

    @asynccontextmanager
    async def _in_slots(self, count: int, options: dict[str, Any]) -> AsyncIterator[None]:
        lora = options.get("lora_request")
        async with self._adapter_slots.taken(lora.lora_int_id) if lora else nullcontext():
            with self.room.holding(count):
                async with self.slots.taken(_scope(), count) as held_already:
                    # Long prompts can fill the KV cache before the slots, and then vLLM queues.
                    if self.scheduler_config.policy == "priority" and not options.get("priority"):
                        options["priority"] = held_already
                    yield


async def _with_route_errors(
    steps: AsyncGenerator[Any, None], params: SamplingParams
) -> AsyncGenerator[Any, None]:
    """Raise errors that a route gives the right status: 400 for a dead end, 500 for our bug."""
    is_constrained = params.structured_outputs is not None
    try:
        async with aclosing(steps):
            async for output in steps:
                for sample in output.outputs if is_constrained else ():
                    if refusal := constraint_failure(sample):
                        raise VLLMValidationError(refusal.message, parameter=refusal.param)
                yield output
    except Exception as error:
        raise own_bug(error) or error from error.__cause__


def _announce_scoring(prompt: Any, params: SamplingParams, model: Any) -> None:
    if params.prompt_logprobs is not None and (scoring := _scope().scoring):
        each = model.get_vocab_size() if params.prompt_logprobs < 0 else params.prompt_logprobs + 1
        try:
            scoring(extract_prompt_len(model, prompt) * each * params.n)
        except InvalidRequest as refusal:
            raise VLLMValidationError(refusal.message, parameter=refusal.param) from None


def _scope() -> JobScope:
    return current_job.get(None) or JobScope()
