"""vLLM's engine, made safe to share. Native jobs and vLLM's own routes both come through here."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any

from vllm import SamplingParams
from vllm.engine.async_llm_engine import AsyncLLMEngine
from vllm.sampling_params import RequestOutputKind

from podllm.engine.fairness import Seats
from podllm.engine.guards import check_params
from podllm.engine.mailbox import Mailbox
from podllm.jobs.engine_protocol import JobScope, current_job

_PROMPTS_PER_TURN = 16


class SharedLLM(AsyncLLMEngine):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.unfinished: set[Mailbox] = set()
        replicas = self.vllm_config.parallel_config.data_parallel_size
        self.seats = Seats(self.vllm_config.scheduler_config.max_num_seqs * replicas)
        _tokenize_in_turns(self.renderer)

    async def add_request(
        self, request_id: str, prompt: Any, params: Any, *args: Any, **kwargs: Any
    ) -> Mailbox:
        if isinstance(params, SamplingParams):
            check_params(params, self.renderer.tokenizer)
        collector = await super().add_request(request_id, prompt, params, *args, **kwargs)
        mailbox = Mailbox(collector, _scope(), self.unfinished.discard)
        self.unfinished.add(mailbox)
        collector.put = mailbox.put
        if early := collector.get_nowait():
            mailbox.put(early)
        return mailbox

    async def encode(self, *args: Any, **kwargs: Any) -> AsyncGenerator[Any, None]:
        async with (
            self.seats.taken(_scope(), 1),
            aclosing(super().encode(*args, **kwargs)) as steps,
        ):
            async for output in steps:
                yield output

    def generate(
        self, prompt: Any, sampling_params: SamplingParams, request_id: str, **kwargs: Any
    ) -> AsyncGenerator[Any, None]:
        run = self._seated if sampling_params.n <= self.seats.capacity else self._in_groups
        return run(prompt, sampling_params, request_id, kwargs)

    async def _seated(
        self, prompt: Any, params: SamplingParams, request_id: str, options: dict[str, Any]
    ) -> AsyncGenerator[Any, None]:
        async with (
            self.seats.taken(_scope(), params.n),
            aclosing(super().generate(prompt, params, request_id, **options)) as steps,
        ):
            async for output in steps:
                yield output

    async def _in_groups(
        self, prompt: Any, params: SamplingParams, request_id: str, options: dict[str, Any]
    ) -> AsyncGenerator[Any, None]:
        """More samples than there are seats, a batch at a time."""
        streams = params.output_kind == RequestOutputKind.DELTA
        gathered = []
        for first in range(0, params.n, self.seats.capacity):
            group = params.clone()
            group.n = min(self.seats.capacity, params.n - first)
            if params.seed is not None:
                group.seed = params.seed + first  # vLLM seeds sample i with seed + i.
            if not streams:
                group.output_kind = RequestOutputKind.FINAL_ONLY
            async with aclosing(self._seated(prompt, group, request_id, options)) as steps:
                async for output in steps:
                    for sample in output.outputs:
                        sample.index += first
                    output.finished &= first + group.n == params.n
                    if not streams:
                        gathered += output.outputs
                        output.outputs = gathered
                    if streams or output.finished:
                        yield output


def _scope() -> JobScope:
    return current_job.get(None) or JobScope()


def _tokenize_in_turns(renderer: Any) -> None:
    """A route would queue all of a job's prompts for the one tokenizer thread at once."""
    tokenize = renderer.tokenize_prompts_async

    async def in_turns(prompts: Sequence[Any], params: Any) -> list[Any]:
        tokenized = []
        for first in range(0, len(prompts), _PROMPTS_PER_TURN):
            tokenized += await tokenize(prompts[first : first + _PROMPTS_PER_TURN], params)
        return tokenized

    renderer.tokenize_prompts_async = in_turns
