"""A child process whose log can be waited on."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil

from tests.support.environment import child_environment

ROOT = Path(__file__).parents[2]
_SEARCH_PATH = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
READY = r"Ready in "


class Process:
    """Runs `program *arguments`. Leaving the `with` block ends it and everything it started."""

    def __init__(self, *arguments, program=sys.executable, cwd=None, **variables):
        self.popen = subprocess.Popen(
            [program, *map(str, arguments)],
            cwd=cwd or ROOT / "tests",  # Away from a developer's own .env.
            env=child_environment(PYTHONPATH=_SEARCH_PATH, **variables),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        self.pid = self.popen.pid
        self._lines = []
        self._ended = False
        self._changed = threading.Condition()
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self):
        with self.popen.stdout as lines:
            for line in lines:
                with self._changed:
                    self._lines.append(line)
                    self._changed.notify_all()
        with self._changed:
            self._ended = True
            self._changed.notify_all()

    @property
    def log(self):
        return "".join(self._lines)

    def wait_for(self, pattern, timeout=400):
        """Return the pattern's first match in the log, once there is one."""
        with self._changed:
            self._changed.wait_for(lambda: self._ended or re.search(pattern, self.log), timeout)
        match = re.search(pattern, self.log)
        assert match, f"{pattern!r} never appeared in:\n{self.log}"
        return match

    def wait(self, timeout=400):
        """Return the exit code, once the process has ended and its log is whole."""
        code = self.popen.wait(timeout)
        with self._changed:
            self._changed.wait_for(lambda: self._ended, 30)
        return code

    def descendants(self):
        try:
            return psutil.Process(self.pid).children(recursive=True)
        except psutil.NoSuchProcess:
            return []

    @contextlib.contextmanager
    def frozen(self, seconds):
        """Stop the whole tree for `seconds`, as FlashBoot does, and then while the block runs."""
        tree = [psutil.Process(self.pid), *self.descendants()]
        self._signal(tree, signal.SIGSTOP)
        try:
            time.sleep(seconds)
            yield
        finally:
            self._signal(tree, signal.SIGCONT)

    def _signal(self, processes, number):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def engine(self):
        """Found by the log: whether vLLM can rename its process depends on the environment."""
        return psutil.Process(int(self.wait_for(r"EngineCore pid=(\d+)")[1]))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        descendants = self.descendants()
        self.popen.send_signal(signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.popen.wait(40)
        self.popen.kill()
        self.popen.wait()
        for process in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
