"""vLLM's own manager, with constraints of both back ends in one batch."""

import asyncio
from types import SimpleNamespace

import numpy as np
import pytest

from tests.engine.structured.rig import engine_config

pytestmark = pytest.mark.engine


async def test_a_large_batch_gets_each_sequences_mask(auto, tokenizer):
    from vllm import SamplingParams
    from vllm.sampling_params import StructuredOutputsParams
    from vllm.v1.request import Request

    from podllm.engine.structured.patch_manager import RemoteGrammarManager
    from podllm.engine.structured.serving import constrained

    config = engine_config(tokenizer)
    config.model_config.skip_tokenizer_init = True
    config.num_speculative_tokens = 0
    config.parallel_config = SimpleNamespace(distributed_executor_backend="uni")
    config.scheduler_config = SimpleNamespace(max_num_seqs=256)
    manager, pool, requests = RemoteGrammarManager(config), auto.pool(), {}

    async def add_requests(params):
        for _ in range(70):  # Over 128 in all, so vLLM fills their masks in threads.
            name = str(len(requests))
            requests[name] = Request(name, [1], params, None)
            manager.grammar_init(requests[name])
        yield SimpleNamespace(outputs=[])

    def allowed():
        masks = manager.grammar_bitmask(requests, list(requests), {})
        bits = np.unpackbits(masks.view(np.uint8), axis=1, bitorder="little")
        return [tokenizer.decode(np.flatnonzero(row).tolist()) for row in bits]

    jobs = []
    for fields in ({"regex": "[12][34]"}, {"grammar": "root ::= [56] [78]"}):
        params = SamplingParams(structured_outputs=StructuredOutputsParams(**fields))
        jobs.append(constrained(pool, params, 0, add_requests))
        await anext(jobs[-1])
    while not all(one.structured_output_request.is_grammar_ready for one in requests.values()):
        await asyncio.sleep(0.01)

    assert allowed() == ["12"] * 70 + ["56"] * 70
    for request, digit in zip(requests.values(), "1" * 70 + "6" * 70, strict=True):
        assert manager.accept_tokens(request, tokenizer.encode(digit))
    assert allowed() == ["34"] * 70 + ["78"] * 70
    for job in jobs:
        await job.aclose()
