"""Times a step's masks in vLLM's manager and in podllm's, with no model around it."""

import asyncio
import json
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import AsyncExitStack, closing
from itertools import product
from pathlib import Path
from typing import Any

from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams
from vllm.tokenizers import get_tokenizer
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from benchmarks.conditions import Conditions
from benchmarks.contenders.program import as_program
from benchmarks.loads import Figures
from benchmarks.parts.constraints import DRAFTS, KINDS, SEQUENCES, VOCABULARY
from podllm.engine.structured.budget import Budget
from podllm.engine.structured.fork_server import ForkServer
from podllm.engine.structured.patch_manager import BoundedManager, with_compiled
from podllm.engine.structured.pool import ConstraintPool
from tests.engine.structured.rig import engine_config, until, write_tekken

_CONSTRAINTS, _STEPS = 8, 40
_TEXT = "The parcel came two days late, and its box was torn open at one corner."
_ITEM = {"title": "Late parcel", "stars": 2, "summary": _TEXT, "refund": True}
_GRAMMAR = r"""
root ::= "[" item (", " item){{0,{most}}} "]"
item ::= "{{" pair (", " pair)* "}}"
pair ::= text ": " (text | [0-9]+ | "true" | "false")
text ::= "\"" [^"]* "\""
"""


def constraint(kind: str, number: int) -> dict[str, Any]:
    if kind == "grammars":
        return {"grammar": _GRAMMAR.format(most=20 + number)}
    types = {"title": "string", "stars": "integer", "summary": "string", "refund": "boolean"}
    closed = {"required": list(types), "additionalProperties": False}
    fields = {key: {"type": one} for key, one in types.items()}
    item = {"type": "object", "properties": fields, **closed}
    return {"json": {"type": "array", "items": item, "maxItems": 20 + number}}


def step_times(manager: Any, requests: list[Any], drafts: int) -> Iterator[float]:
    """Each sequence is at a place of its own in the answer. Of its drafts, the first is kept."""
    answer = manager.tokenizer.encode(json.dumps([_ITEM] * 6), add_special_tokens=False)
    by_id = {one.request_id: one for one in requests}
    places = {name: int(name) % 40 for name in by_id}
    for name, request in by_id.items():
        assert manager.accept_tokens(request, answer[: places[name]])
    trim = getattr(manager, "trim_spec_tokens", None) or manager.validate_tokens
    taken = 2 if drafts else 1
    for _ in range(_STEPS):
        drafted = {name: answer[at : at + drafts] for name, at in places.items() if drafts}
        began = time.perf_counter()
        drafted = {name: trim(by_id[name], tokens) for name, tokens in drafted.items()}
        manager.grammar_bitmask(by_id, list(by_id), drafted)
        for name, at in places.items():
            assert manager.accept_tokens(by_id[name], answer[at : at + taken])
        yield time.perf_counter() - began
        places = {name: at + taken for name, at in places.items()}


async def prepare(
    tokenizer: Any, kind: str, drafts: int, pool: ConstraintPool | None, jobs: AsyncExitStack
) -> Iterator[float]:
    """With no pool, the manager is vLLM's."""
    config = engine_config(tokenizer, SEQUENCES, drafts)
    manager = (BoundedManager if pool else StructuredOutputManager)(config)
    manager.tokenizer, manager._use_async_grammar_compilation = tokenizer, False
    requests = []
    for number in range(SEQUENCES):
        fields = constraint(kind, number % _CONSTRAINTS)
        params = SamplingParams(structured_outputs=StructuredOutputsParams(**fields))
        if pool:
            path = await jobs.enter_async_context(pool.compiled(fields))
            params = with_compiled(params, 1 + number, path)
        params.verify(config.model_config, None, config.structured_outputs_config, tokenizer)
        params.all_stop_token_ids.add(tokenizer.eos_token_id)
        requests.append(Request(str(number), [1], params, None))
        manager.grammar_init(requests[-1])
    await until(lambda: all(one.structured_output_request.grammar for one in requests))
    return step_times(manager, requests, drafts)


async def compare(tokenizer: Any, pool: ConstraintPool) -> Figures:
    """The two take turns step by step, because the host's speed changes within seconds."""
    figures = Figures()
    for kind, drafts in product(KINDS, DRAFTS):
        async with AsyncExitStack() as jobs:
            both = [await prepare(tokenizer, kind, drafts, one, jobs) for one in (None, pool)]
            steps = list(zip(*both, strict=True))
        for at, name in enumerate(("vllm_masks", "masks")):
            figures[f"{name} {kind} {drafts}"] = 1000 * statistics.median(one[at] for one in steps)
    return figures


def measure(_: Conditions) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        write_tekken(Path(folder), VOCABULARY)
        tokenizer = get_tokenizer(folder, tokenizer_mode="mistral")
    with closing(ForkServer(engine_config(tokenizer), tokenizer)) as server:
        return asyncio.run(compare(tokenizer, ConstraintPool(server, Budget())))


if __name__ == "__main__":
    as_program(measure)
