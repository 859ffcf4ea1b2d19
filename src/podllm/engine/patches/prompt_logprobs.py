"""Decodes a prompt's logprobs in a thread. vLLM would on the event loop, for seconds at a time."""

import copy
from functools import partial
from typing import Any

from vllm.v1.engine.logprobs import LogprobsProcessor

from podllm.system.patching import wrap
from podllm.system.threads import compute


class _Undecoded(list[Any]):
    """Takes the place of an output's `prompt_logprobs`."""

    def __init__(self, processor: Any) -> None:
        super().__init__([None])  # vLLM passes on only a list that has entries.
        self.processor = copy.copy(processor)
        self.updates: list[Any] = []

    def decode(self) -> Any:
        while self.updates:
            self.updates.pop(0)()
        return self.processor.prompt_logprobs


def _put_off(update: Any, processor: Any, /, *args: Any, **kwargs: Any) -> None:
    if not isinstance(later := processor.prompt_logprobs, _Undecoded):
        later = processor.prompt_logprobs = _Undecoded(processor)
    later.updates.append(partial(update, later.processor, *args, **kwargs))


async def decode_prompt_logprobs(output: Any) -> None:
    if isinstance(output.prompt_logprobs, _Undecoded):
        output.prompt_logprobs = await compute(output.prompt_logprobs.decode)


wrap(LogprobsProcessor, "_update_prompt_logprobs", _put_off, "score a prompt beside other jobs")
