"""Where one request's outputs wait for their reader."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Any

from podllm.jobs.engine_protocol import HeldStep, JobScope


class Mailbox:
    """Stands in for vLLM's collector, which merges steps whenever the reader is late.

    Here steps merge only where the job holds them back, so that a job's largest chunk size holds
    and a tool parser sees every step.
    """

    def __init__(
        self, collector: Any, scope: JobScope, on_end: Callable[["Mailbox"], None]
    ) -> None:
        self.request_id: str = collector.request_id
        self._scope = scope
        self._streams: bool = collector.aggregate
        self._on_end = on_end
        self._outputs: deque[Any] = deque()
        self._held: Any = None
        self._prompt_counted = False
        self._generated: Callable[[], int] | None = None
        self._filled = asyncio.Event()

    def count_early(self, prompt_tokens: int, generated: Callable[[], int]) -> None:
        """Count an unstreamed request as it runs, since its job may stop before it reports."""
        self._scope.usage["input"] += prompt_tokens
        self._prompt_counted = bool(prompt_tokens)
        self._generated = generated
        self._scope.uncounted.add(generated)

    def put(self, output: Any) -> None:
        if isinstance(output, Exception):
            self._release()
            self._deliver(output)
            return
        if output.finished:
            self._on_end(self)
        tokens = self._count(output)
        if self._scope.gathered and not self._streams and tokens:
            positions = (at for sample in output.outputs for at in sample.logprobs or ())
            self._scope.gathered(tokens, sum(map(len, positions)))
        if self._scope.hold is None or not self._streams:
            self._deliver(output)
            return
        characters = sum(len(sample.text) for sample in output.outputs)
        if self._held is None:
            self._held = output
        else:
            self._held.add(output, aggregate=True)
        self._scope.hold(HeldStep(tokens, characters, output.finished, self._release))

    def get_nowait(self) -> Any:
        output = self._outputs.popleft() if self._outputs else None
        if isinstance(output, Exception):
            raise output
        return output

    async def get(self) -> Any:
        while not self._outputs:
            self._filled.clear()
            await self._filled.wait()
        return self.get_nowait()

    def close(self) -> None:
        self._on_end(self)

    def _count(self, output: Any) -> int:
        usage = self._scope.usage
        if not self._prompt_counted:
            self._prompt_counted = True
            usage["input"] += len(output.prompt_token_ids or ())
        generated = isinstance(output.outputs, list) and (self._streams or output.finished)
        tokens = sum(len(sample.token_ids) for sample in output.outputs) if generated else 0
        usage["output"] += tokens
        if output.finished and self._generated:
            self._scope.uncounted.discard(self._generated)
        return tokens

    def _release(self) -> None:
        if self._held is not None:
            self._deliver(self._held)
            self._held = None

    def _deliver(self, output: Any) -> None:
        self._outputs.append(output)
        self._filled.set()
