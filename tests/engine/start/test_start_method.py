import subprocess
import sys

import pytest

from builder.check_gpu.driver import ADA, Driver
from tests.support.environment import child_environment

PROGRAM = """
import ctypes, logging, os, sys, threading
from podllm.engine.start.start_method import StartMethod
from podllm.system.fork_safety import METHOD

logging.basicConfig(level="INFO", stream=sys.stdout)
cuda = ctypes.CDLL("libcuda.so.1")
{before}
method = StartMethod(os.environ)
{during}
method.settle()
print(os.environ.get(METHOD, "fork"))
"""
THREAD = "threading.Thread(target=threading.Event().wait, daemon=True).start()"


@pytest.fixture(scope="module")
def gpu_host(tmp_path_factory):
    return Driver(tmp_path_factory.mktemp("driver")).environment(ADA, 1)


@pytest.mark.parametrize(
    ("before", "during", "variables", "reason"),
    [
        ("", "", {"VLLM_ENABLE_CUDA_COMPATIBILITY": 0}, None),
        ("", "sys.modules['torch'] = sys", {}, None),
        ("cuda.cuInit(0)", "", {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}, "CUDA was opened before"),
        ("sys.modules['torch'] = sys", "", {}, "torch was imported before"),
        (THREAD, "", {}, "a thread was started before"),
        ("", "cuda.cuInit(0)", {}, "a library opened CUDA"),
        ("", "os.environ[METHOD] = 'spawn'", {}, "vLLM requires it"),
        ("", "", {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}, "VLLM_WORKER_MULTIPROC_METHOD"),
        ("", "", {"VLLM_ENABLE_CUDA_COMPATIBILITY": "yes"}, "VLLM_ENABLE_CUDA_COMPATIBILITY"),
    ],
)
def test_the_engine_forks_unless_the_log_says_why_not(gpu_host, before, during, variables, reason):
    command = [sys.executable, "-c", PROGRAM.format(before=before, during=during)]
    environment = child_environment(**gpu_host, **variables)
    log, method = subprocess.check_output(command, env=environment, text=True).splitlines()
    assert method == ("spawn" if reason else "fork")
    assert f"started by {method}" in log
    assert f"because {reason or 'nothing'}" in log
