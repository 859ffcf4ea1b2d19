"""The limit: the serving loads on `AsyncLLMEngine.generate`, with no queue and no network."""

import asyncio
import gc
import json
import sys
import time
import uuid
from contextlib import suppress
from multiprocessing.connection import Listener

import uvloop
from vllm import AsyncEngineArgs, AsyncLLMEngine, SamplingParams
from vllm.sampling_params import RequestOutputKind
from vllm.usage.usage_lib import UsageContext

from benchmarks.conditions import Conditions
from benchmarks.contenders.engine_arguments import engine_arguments
from benchmarks.loads import Answer, Load, Outcome, Request


async def start_engine(conditions: Conditions) -> AsyncLLMEngine:
    arguments = AsyncEngineArgs.from_cli_args(engine_arguments(conditions))
    # The context decides the default batch sizes, which must be the servers'.
    return AsyncLLMEngine.from_engine_args(arguments, usage_context=UsageContext.OPENAI_API_SERVER)


async def run_load(engine: AsyncLLMEngine, load: Load) -> Outcome:
    # Requests wait in the scheduler, so that a batch slot is filled in the step after it empties.
    slots = asyncio.Semaphore(load.at_once or load.jobs)

    async def ask(request: Request) -> Answer:
        kind = RequestOutputKind.DELTA if request.stream else RequestOutputKind.FINAL_ONLY
        tokens, first_token_s = 0, 0.0
        async with slots:
            await asyncio.sleep(request.pause_s)
            sent = time.perf_counter()
            sampling = SamplingParams(**request.sampling, output_kind=kind)
            async for output in engine.generate(request.prompt, sampling, uuid.uuid4().hex):
                first_token_s = first_token_s or time.perf_counter() - sent
                tokens += len(output.outputs[0].token_ids)
        return Answer(request, tokens, first_token_s)

    requests = load.requests()
    began = time.perf_counter()
    answers = await asyncio.gather(*map(ask, requests))
    return Outcome(answers, time.perf_counter() - began)


def serve_loads(conditions: Conditions, address: str) -> None:
    """Answer each load that comes over the Unix socket with its outcome."""
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as loop:
        engine = loop.run(start_engine(conditions))
        gc.freeze()  # As vLLM's server does.
        try:
            with Listener(address) as listener, suppress(EOFError):
                print("Waiting for loads.", flush=True)
                caller = listener.accept()
                while True:
                    caller.send(loop.run(run_load(engine, caller.recv())))
        finally:
            engine.shutdown()


if __name__ == "__main__":
    serve_loads(Conditions(**json.loads(sys.argv[1])), sys.argv[2])
