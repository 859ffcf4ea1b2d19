"""Has `engine.structured` check, compile and follow constraints in vLLM's place.

vLLM checks them on the event loop, and compiles and follows them in the engine with no bound. Up to
0.34 it also keeps the first job's back end for all others.
"""

import logging
from collections.abc import AsyncGenerator, Callable, Iterator
from concurrent.futures import Future
from contextlib import aclosing, contextmanager
from importlib import metadata
from typing import Any

import msgspec
import torch
import vllm
from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import StructuredOutputsParams
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.utils.mistral import is_mistral_tokenizer
from vllm.v1.engine import core
from vllm.v1.structured_output import StructuredOutputManager

from podllm.engine.structured.backends import Backends
from podllm.engine.structured.budget import Budget
from podllm.engine.structured.fork_server import fork_server
from podllm.engine.structured.matchers import mask_words
from podllm.engine.structured.mistral import mismatch_warning
from podllm.engine.structured.pool import ConstraintPool
from podllm.engine.structured.remote import PROCESS_ENDED, RemoteGrammar
from podllm.errors import InvalidRequest
from podllm.jobs.structured import dead_end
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

logger = logging.getLogger(__name__)

Steps = AsyncGenerator[Any, None]

_KINDS = ("json", "regex", "choice", "grammar", "json_object", "structural_tag")
_REMOTE = "podllm"


@contextmanager
def constraint_pool(config: Any) -> Iterator[ConstraintPool | None]:
    """Enter it before the engine forks. None where constraints are left to vLLM."""
    model, parallel = config.model_config, config.parallel_config
    options, tokenizer = config.structured_outputs_config, cached_tokenizer_from_config(model)
    if is_mistral_tokenizer(tokenizer) and tokenizer.supports_grammar:
        warning = mismatch_warning(vllm.__version__, metadata.version("mistral-common"))
        if warning:
            logger.warning(warning)
    if model.runner_type != "generate" or tokenizer is None or model.is_diffusion:
        yield None  # vLLM refuses every constraint.
    elif (
        parallel.data_parallel_backend == "ray"
        or parallel.data_parallel_size_local < parallel.data_parallel_size
    ):
        # These engines are not our children, so each would keep its first job's back end.
        options.backend = "xgrammar" if options.backend == "auto" else options.backend
        yield None
    else:
        with fork_server(Backends(config, tokenizer)) as address:
            yield ConstraintPool(address, Budget())


class CheckedParams(SamplingParams):  # type: ignore[misc]
    def _validate_structured_outputs(self, *args: Any, **kwargs: Any) -> None:
        pass


async def constrained(
    pool: ConstraintPool, params: SamplingParams, job: int, generate: Callable[[Any], Steps]
) -> Steps:
    """`generate`'s outputs. A sample that its constraint failed has the cause as `stop_reason`."""
    fields = {kind: getattr(params.structured_outputs, kind) for kind in _KINDS}
    try:
        async with pool.compiled(fields) as constraint:
            # The engine needs only the address. No request can set this field.
            stand_in = StructuredOutputsParams(json_object=True)
            stand_in._backend = f"{_REMOTE} {job} {constraint.address}"
            sent = msgspec.structs.asdict(params) | {"structured_outputs": stand_in}
            async with aclosing(generate(CheckedParams(**sent))) as steps:
                async for output in steps:
                    for sample in output.outputs:
                        if sample.finish_reason == "error" and sample.stop_reason == PROCESS_ENDED:
                            sample.stop_reason = await constraint.cause_of_end()
                    yield output
    except InvalidRequest as refusal:  # A route would call ours its own fault.
        raise VLLMValidationError(refusal.message, parameter=refusal.param) from None


def constraint_failure(sample: Any) -> InvalidRequest | None:
    """A constraint fails a sample on a token. The engine's own failures bring none."""
    if sample.finish_reason != "error" or not sample.token_ids:
        return None
    cause = sample.stop_reason
    return InvalidRequest(cause, "structured_outputs") if isinstance(cause, str) else dead_end()


def use_remote_grammars() -> None:
    """Call it in the engine's process, before that starts."""
    core.StructuredOutputManager = RemoteGrammarManager


class RemoteGrammarManager(StructuredOutputManager):  # type: ignore[misc]
    _steps = 0

    def grammar_init(self, request: Any) -> None:
        structured = request.structured_output_request
        if structured is None or not structured.params._backend.startswith(_REMOTE):
            super().grammar_init(request)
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
