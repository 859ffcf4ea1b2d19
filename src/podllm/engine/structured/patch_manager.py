"""Has the engine take a request's masks from the constraint's process.

vLLM would check a constraint on the event loop, and compile and follow it with no bound.
"""

from concurrent.futures import Future
from typing import Any

import msgspec
import torch
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.engine import core
from vllm.v1.structured_output import StructuredOutputManager

from podllm.engine.structured.matchers import mask_words
from podllm.engine.structured.remote import RemoteGrammar
from podllm.system.patching import require

require(
    "bound the cost of structured output",
    lambda: (
        SamplingParams._validate_structured_outputs,
        StructuredOutputsParams._backend,
        StructuredOutputManager.grammar_init,
        StructuredOutputManager.grammar_bitmask,
        core.StructuredOutputManager,
    ),
)

_REMOTE = "podllm"


class CheckedParams(SamplingParams):  # type: ignore[misc]
    def _validate_structured_outputs(self, *args: Any, **kwargs: Any) -> None:
        pass


def with_remote_grammar(params: SamplingParams, job: int, address: str) -> CheckedParams:
    """Replace the constraint by its process's address, in a field that no request can set."""
    stand_in = StructuredOutputsParams(json_object=True)
    stand_in._backend = f"{_REMOTE} {job} {address}"
    return CheckedParams(**msgspec.structs.asdict(params) | {"structured_outputs": stand_in})


def use_remote_grammars() -> None:
    """Call it in the engine's process, before that starts."""
    core.StructuredOutputManager = RemoteGrammarManager


class RemoteGrammarManager(StructuredOutputManager):  # type: ignore[misc]
    _steps = 0

    def grammar_init(self, request: Any, *args: Any, **kwargs: Any) -> None:
        structured = request.structured_output_request
        if structured is None or not structured.params._backend.startswith(_REMOTE):
            super().grammar_init(request, *args, **kwargs)
            return
        config, (_, job, address) = self.vllm_config, structured.params._backend.split(" ", 2)
        drafts = config.num_speculative_tokens
        if self._grammar_bitmask is None:  # type: ignore[has-type]
            # vLLM 0.32 would ask its one back end for this.
            rows = config.scheduler_config.max_num_seqs * (1 + drafts)
            words = mask_words(config.model_config.get_vocab_size())
            self._grammar_bitmask = torch.empty((rows, words), dtype=torch.int32)
        structured.grammar = _FirstMask(
            RemoteGrammar(request, address, job, drafts, lambda: self._steps)
        )

    def grammar_bitmask(self, *args: Any, **kwargs: Any) -> Any:
        bitmask = super().grammar_bitmask(*args, **kwargs)
        self._steps += 1
        return bitmask


class _FirstMask(Future[RemoteGrammar]):
    """The scheduler polls this, and leaves the request waiting until it is done."""

    def __init__(self, grammar: RemoteGrammar) -> None:
        super().__init__()
        self.set_result(grammar)

    def done(self) -> bool:
        return self.result().is_ready()
