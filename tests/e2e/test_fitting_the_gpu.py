"""Real starts on a CPU, with the failures of a GPU injected into vLLM's worker."""

import re

import pytest

from tests.e2e.test_starts import worker_on_a_queue
from tests.support.hub import Hub, files_of

pytestmark = [pytest.mark.engine, pytest.mark.long]

JOB = {"prompt": "Hello", "max_tokens": 2}


@pytest.fixture
def failing_with(tmp_path):
    def variables(*faults):
        (tmp_path / "faults").write_text(" ".join(faults))
        worker = "tests.support.faulty_worker.FaultyWorker"
        return {"WORKER_CLS": worker, "FAULTS": tmp_path / "faults"}

    return variables


def lowered(log):
    return re.findall(r"starts again with (.*?)\. ", log)


def test_a_start_that_does_not_fit_is_lowered_until_it_answers(fast_model, failing_with, tmp_path):
    variables = {"MODEL_NAME": "org/model", "HF_HOME": tmp_path, "MAX_NUM_BATCHED_TOKENS": 4096}
    with Hub() as hub:
        hub.publish("org/model", files_of(fast_model))
        variables |= failing_with("hybrid", "memory") | hub.environment
        with worker_on_a_queue(**variables) as (queue, worker):
            worker.wait_for("starts again")
            hub.requests.clear()
            first, second = (queue.submit(JOB).wait().output[-1]["metrics"] for _ in range(2))
    assert lowered(worker.log) == ["MAX_NUM_SEQS=12", "MAX_NUM_SEQS=6"]
    assert worker.log.count("The engine is started by fork") == 3
    assert not hub.requests
    assert queue.calls("take")[0].query["batch_size"] == "6"
    assert first["startup_s"].keys() >= {"total", "import", "engine", "engine again", "app"}
    assert "startup_s" not in second


def test_what_the_operator_set_stays_and_memory_gets_one_more_try(fast_model, failing_with):
    variables = {"MAX_NUM_SEQS": 100, "PERFORMANCE_MODE": "throughput"}
    variables |= failing_with("memory", "memory") | {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    with worker_on_a_queue(MODEL_NAME=fast_model, **variables) as (queue, worker):
        error = queue.submit(JOB).wait().error
    assert lowered(worker.log) == ["MAX_NUM_BATCHED_TOKENS=2048"]
    assert worker.log.count("The engine is started by spawn") == 2
    assert error["type"] == "startup_error"
    assert "CUDA out of memory" in error["message"]


def test_a_fault_of_the_host_ends_the_worker_and_fails_no_job(fast_model, failing_with):
    with worker_on_a_queue(MODEL_NAME=fast_model, **failing_with("host")) as (queue, worker):
        job = queue.submit(JOB)
        assert worker.wait() != 0
    assert "GPU is lost\nThis looks like a fault of the host." in worker.log
    assert not lowered(worker.log)
    assert job.status == "IN_QUEUE"
    assert not queue.calls("take")
