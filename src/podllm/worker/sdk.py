"""Every use of the RunPod SDK's internals. Importing the SDK takes a second, so it is done late."""

import asyncio
import os
import sys
from typing import Any

from podllm.system.patching import require
from podllm.system.processes import die_with_parent
from podllm.system.signals import reset_signals

_WITHOUT_THE_SDKS_CHECKS = {
    "RUNPOD_SKIP_AUTO_SYSTEM_CHECKS": "true",
    "RUNPOD_SKIP_GPU_CHECK": "true",
}


def run_fitness_checks() -> None:
    """Run every check. One that fails prints its cause and ends the process."""
    asyncio.run(_fitness().run_fitness_checks())


def run_registered_checks() -> None:
    """Run only the checks that handler.py has registered."""
    if "runpod" in sys.modules:
        os.environ.update(_WITHOUT_THE_SDKS_CHECKS)
        run_fitness_checks()


def disable_fitness_checks() -> None:
    """Keep the SDK from running the checks again, which would open CUDA beside the model."""
    os.environ.update(_WITHOUT_THE_SDKS_CHECKS)
    _fitness().clear_fitness_checks()


def end_heartbeat_with_worker() -> None:
    """Tie the SDK's forked heartbeat to this process, or it would outlive a killed worker."""
    worker_pid = os.getpid()
    os.register_at_fork(after_in_child=lambda: die_with_parent(worker_pid))
    os.register_at_fork(after_in_child=reset_signals)


def _fitness() -> Any:
    from runpod.serverless.modules import rp_fitness as fitness

    require("check the host", lambda: (fitness.run_fitness_checks, fitness.clear_fitness_checks))
    return fitness
