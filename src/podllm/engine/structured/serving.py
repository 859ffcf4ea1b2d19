"""Compiles a request's constraint in the pool, and reports how it failed."""

import logging
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, closing, contextmanager
from importlib import metadata
from typing import Any, NamedTuple

import vllm
from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.utils.mistral import is_mistral_tokenizer

from podllm.engine.structured.budget import Budget
from podllm.engine.structured.fork_server import ForkServer
from podllm.engine.structured.grammar import PROCESS_LOST
from podllm.engine.structured.mistral import mismatch_warning
from podllm.engine.structured.patch_manager import with_compiled
from podllm.engine.structured.pool import ConstraintPool
from podllm.errors import InvalidRequest, ServerError
from podllm.jobs.structured import dead_end

logger = logging.getLogger(__name__)

Steps = AsyncGenerator[Any, None]

_KINDS = ("json", "regex", "choice", "grammar", "json_object", "structural_tag")


class Pools(NamedTuple):
    grammars: ConstraintPool | None = None
    """None where constraints are left to vLLM."""
    validators: ConstraintPool | None = None


@contextmanager
def constraint_pool(config: Any) -> Iterator[Pools]:
    """Enter it before the engine forks."""
    model, parallel = config.model_config, config.parallel_config
    options, tokenizer = config.structured_outputs_config, cached_tokenizer_from_config(model)
    if is_mistral_tokenizer(tokenizer) and tokenizer.supports_grammar:
        warning = mismatch_warning(vllm.__version__, metadata.version("mistral-common"))
        if warning:
            logger.warning(warning)
    if model.runner_type != "generate" or tokenizer is None or model.is_diffusion:
        yield Pools()  # vLLM refuses every constraint.
        return
    far_engines = (
        parallel.data_parallel_backend == "ray"
        or parallel.data_parallel_size_local < parallel.data_parallel_size
    )
    if far_engines and options.backend == "auto":
        # These engines are not our children, so each would keep its first job's back end.
        options.backend = "xgrammar"
    with (
        closing(ForkServer(config, tokenizer)) as server,
        closing(ConstraintPool(server, Budget())) as pool,
    ):
        yield Pools(None if far_engines else pool, pool)


async def constrained(
    pool: ConstraintPool, params: SamplingParams, job: int, generate: Callable[[Any], Steps]
) -> Steps:
    """`generate`'s outputs. A sample that its constraint failed has the cause as `stop_reason`."""
    fields = {kind: getattr(params.structured_outputs, kind) for kind in _KINDS}
    try:
        async with (
            pool.compiled(fields) as path,
            aclosing(generate(with_compiled(params, job, path))) as steps,
        ):
            async for output in steps:
                if any(sample.stop_reason == PROCESS_LOST for sample in output.outputs):
                    raise ServerError(PROCESS_LOST)
                yield output
    except InvalidRequest as refusal:  # A route would call ours its own fault.
        raise VLLMValidationError(refusal.message, parameter=refusal.param) from None


def constraint_failure(sample: Any) -> InvalidRequest | None:
    """A constraint fails a sample on a token. The engine's own failures bring none."""
    if sample.finish_reason != "error" or not sample.token_ids:
        return None
    cause = sample.stop_reason
    return InvalidRequest(cause, "structured_outputs") if isinstance(cause, str) else dead_end()
