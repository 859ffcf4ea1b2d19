import subprocess
import sys

import pytest

from podllm.errors import StartupError
from podllm.worker import RunPodQueue
from tests.support.queue import API_KEY


def test_there_is_no_queue_unless_the_environment_names_one():
    assert RunPodQueue.from_env({"RUNPOD_POD_ID": "pod"}) is None


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("RUNPOD_WEBHOOK_GET_JOB", "nowhere"),
        ("RUNPOD_WEBHOOK_POST_OUTPUT", ""),
        ("RUNPOD_WEBHOOK_POST_STREAM", ""),
        ("RUNPOD_PING_INTERVAL", "often"),
    ],
)
def test_a_queue_that_could_not_be_answered_is_refused_by_name(queue, name, value):
    with pytest.raises(StartupError, match=name):
        RunPodQueue.from_env({**queue.environment, name: value})


def test_a_queue_does_not_show_its_key(queue):
    assert API_KEY not in repr(RunPodQueue.from_env(queue.environment))


def test_importing_the_worker_leaves_the_slow_sdk_alone():
    check = "import sys, podllm.worker; sys.exit('runpod' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
