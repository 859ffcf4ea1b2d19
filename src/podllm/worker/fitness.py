"""The RunPod SDK's checks of the host, run beside the start."""

import contextlib
import os
import re
import signal
import sys
import tempfile

from podllm.errors import HostError
from podllm.system.fork_safety import fork_hazard
from podllm.system.logs import redact
from podllm.system.processes import Forked
from podllm.worker.sdk import run_fitness_checks, run_registered_checks

_IN_A_NEW_INTERPRETER = "from podllm.worker import sdk; sdk.run_fitness_checks()"


class FitnessChecks:
    """Runs the checks in a child, forked so as to include those that handler.py registers.

    They open CUDA, which would keep this process from forking, and a failed one ends its process.
    Once handler.py has used torch or CUDA, a forked child cannot. The SDK's checks then run in a
    new interpreter, and the registered ones here.
    """

    def __init__(self) -> None:
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `close`)
        self._log = ""
        self._hazard = fork_hazard()
        self._child = Forked(self._check)
        if self._hazard:
            run_registered_checks()

    def wait(self) -> None:
        """Wait for the checks. Raises `HostError` if one failed."""
        self._child.process.join()
        self.close()
        if code := self._child.process.exitcode:
            # On the platform the SDK's lines are JSON objects, elsewhere plain text.
            named = re.search(r'Fitness check failed: (.*?)(", "level".*)?$', self._log, re.M)
            cause = named[1] if named else f"exit code {code}. {self._log[-1000:]}"
            raise HostError(redact(f"This host failed a fitness check: {cause}"))

    def close(self) -> None:
        """End the checks, and whatever they started."""
        if not self._output.closed:
            assert self._child.process.pid
            with self._child, contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._child.process.pid, signal.SIGKILL)
            with self._output:
                self._output.seek(0)
                self._log = self._output.read().decode(errors="replace").strip()

    def _check(self) -> None:
        os.setpgid(0, 0)
        os.nice(5)  # Where cores are few, the import of vLLM goes first.
        os.dup2(self._output.fileno(), 1)
        os.dup2(self._output.fileno(), 2)
        if self._hazard:
            os.execv(sys.executable, [sys.executable, "-P", "-c", _IN_A_NEW_INTERPRETER])
        try:
            run_fitness_checks()
        except Exception as error:
            sys.exit(str(error))
