"""Has the engine follow a request's compiled constraint, within its budget.

vLLM would check a constraint on the event loop, and compile and follow it with no bound.
"""

import math
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import msgspec
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.engine import core
from vllm.v1.structured_output import StructuredOutputManager

from podllm.engine.structured.steps import StepMasks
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

_OURS = "podllm"


class CheckedParams(SamplingParams):  # type: ignore[misc]
    def _validate_structured_outputs(self, *args: Any, **kwargs: Any) -> None:
        pass


def with_compiled(params: SamplingParams, job: int, path: Path) -> CheckedParams:
    """Replace the constraint by its compiled file, in a field that no request can set."""
    stand_in = StructuredOutputsParams(json_object=True)
    stand_in._backend = f"{_OURS} {job} {path}"
    return CheckedParams(**msgspec.structs.asdict(params) | {"structured_outputs": stand_in})


def use_compiled_constraints() -> None:
    """Call it in the engine's process, before that starts."""
    core.StructuredOutputManager = BoundedManager


class BoundedManager(StructuredOutputManager):  # type: ignore[misc]
    _masks: StepMasks | None = None

    def grammar_init(self, request: Any, *args: Any, **kwargs: Any) -> None:
        structured = request.structured_output_request
        if structured is None or not structured.params._backend.startswith(_OURS):
            super().grammar_init(request, *args, **kwargs)
            return
        _, job, path = structured.params._backend.split(" ", 2)
        if self._masks is None:
            self._masks = StepMasks(self.vllm_config, self.tokenizer, Path(path).parent)
            self._grammar_bitmask = self._masks.bitmask
            self.fill_bitmask_parallel_threshold = math.inf  # Its threads would only take notes.
        structured.grammar = _Loading(self._masks.new_grammar(request, int(job), path))

    def grammar_bitmask(self, *args: Any, **kwargs: Any) -> Any:
        bitmask = super().grammar_bitmask(*args, **kwargs)
        if self._masks:
            self._masks.fill()
        return bitmask


class _Loading(Future[Any]):
    """The scheduler polls this, and leaves the request waiting until it is done."""

    def __init__(self, grammar: Any) -> None:
        super().__init__()
        self.set_result(grammar)

    def done(self) -> bool:
        return bool(self.result().constraint.is_ready())
