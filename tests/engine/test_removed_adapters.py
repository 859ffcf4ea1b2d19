import asyncio
from unittest.mock import MagicMock

import pytest

from podllm.system.processes import in_fork


@pytest.mark.engine
def test_a_job_that_outlives_its_adapter_never_makes_vllm_read_the_files_again():
    def step():
        from vllm.lora.layers import LoRAMapping
        from vllm.lora.request import LoRARequest

        from podllm.engine.lora.patch_worker import WorkerAdapters

        worker = MagicMock()
        activate = worker.model_runner.lora_manager.set_active_adapters
        (adapters := WorkerAdapters(worker)).start()
        adapters.remove(1)
        adapters.read("sql", 2, "/new")
        batch = {LoRARequest("sql", 1, "/gone"), LoRARequest("sql", 2, "/new")}
        worker.model_runner.lora_manager.set_active_adapters(batch, LoRAMapping((1, 2, 2), (1, 2)))
        requests, mapping = activate.call_args.args
        return [one.lora_path for one in requests], mapping.index_mapping, mapping.prompt_mapping

    assert in_fork(step) == (["/new"], (0, 2, 2), (0, 2))


@pytest.mark.engine
def test_every_replicas_answer_to_a_load_counts():
    def ask():
        from vllm.v1.engine.async_llm import AsyncLLM
        from vllm.v1.engine.core_client import DPLBAsyncMPClient

        from podllm.engine.lora.patch_calls import call_workers

        async def answer(*_, engine):
            return engine

        llm = object.__new__(AsyncLLM)
        llm.shutdown = lambda: None
        client = llm.engine_core = object.__new__(DPLBAsyncMPClient)
        client.core_engines, client._call_utility_async = [[None, None], [None, "Full."]], answer
        return asyncio.run(call_workers(llm, "add", 1))

    assert in_fork(ask) == [None, None, None, "Full."]
