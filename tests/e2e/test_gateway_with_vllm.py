"""The real clients and real vLLM, through the gateway, on a platform at its worst."""

import time
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest

from tests.gateway.rig import (
    ask_anthropic,
    ask_openai,
    cold,
    cut_stream,
    lose_chunks,
    open_gateway,
    repeat_chunks,
)
from tests.support.models import SMOL
from tests.support.runpod_api import HANDLER, RunPod

COLD_SECONDS = 180
QUESTION = (SMOL, "Tell me a long story about a lighthouse.", 40)
CLIENTS = (ask_openai, ask_anthropic)


@pytest.mark.engine
@pytest.mark.long
def test_streams_equal_the_unstreamed_answers_across_a_cold_start_cuts_and_lost_replies():
    variables = {"MODEL_NAME": SMOL, "DTYPE": "float32", "MAX_MODEL_LEN": "512"}
    with RunPod(HANDLER) as runpod:
        endpoint = runpod.add("chat", env=variables)
        with ThreadPoolExecutor(4) as pool, open_gateway(runpod, "chat") as gateway:
            with cold(endpoint):
                calls = [
                    pool.submit(ask, gateway, *QUESTION, stream=stream)
                    for stream, ask in product((False, True), CLIENTS)
                ]
                time.sleep(COLD_SECONDS)  # The wait is what is tested.
                assert [job.status for job in endpoint.queue.jobs.values()] == ["IN_QUEUE"] * 4
            whole, *others = [call.result() for call in calls]
            assert len(whole.split()) > 20
            assert others == [whole] * 3

            for fault, ask in product((repeat_chunks, lose_chunks, cut_stream), CLIENTS):
                fault(endpoint)
                assert ask(gateway, *QUESTION, stream=True) == whole, (fault, ask)
        jobs = [job.wait() for job in endpoint.queue.jobs.values()]
    assert [job.status for job in jobs] == ["COMPLETED"] * 10
    assert [len(job.chunks) - len(job.output) for job in jobs[4:6]] == [2, 2]
    assert all(len(job.output) > 2 for job in jobs[8:])
