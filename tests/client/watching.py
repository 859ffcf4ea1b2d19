"""Looks at an endpoint, and at a local Generator's processes, from outside."""

import asyncio
import os
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from podllm.client.target import Target
from podllm.client.transport import Transport
from tests.support.survivors import survivors

FAKE_CHILD = ("-m", "tests.client.fake_child")


class Watcher:
    def __init__(self, target):
        self.target = target

    def open_jobs(self):
        jobs = self._get(Transport.call, "/health")["jobs"]
        return jobs["inProgress"] + jobs["inQueue"]

    def wait_until_running(self, requests):
        """Return once the engine has that many requests in its batch."""
        while self._running() != requests:
            pass

    def _running(self):
        series = self._get(Transport.fetch, "/metrics").decode()
        counts = re.findall(r"^\S*requests_running\S* (\S+)$", series, re.MULTILINE)
        return sum(map(float, counts))

    def _get(self, method, path):
        async def get():
            transport = Transport(self.target)
            try:
                return await method(transport, "GET", path)
            finally:
                await transport.close()

        with ThreadPoolExecutor() as pool:
            return pool.submit(asyncio.run, get()).result()


class LocalChild(Watcher):
    """The newest local engine of a process."""

    def __init__(self, parent_pid=None):
        parent = psutil.Process(parent_pid or os.getpid())
        engines = [child for child in parent.children() if _socket_of(child)]
        self.process = max(engines, key=psutil.Process.create_time)
        self.processes = [self.process, *self.process.children(recursive=True)]
        self.socket = Path(_socket_of(self.process))
        super().__init__(Target("http://localhost", socket_path=str(self.socket)))

    def survivors(self, timeout=0):
        return survivors(self.processes, timeout)


def _socket_of(process):
    with suppress(psutil.NoSuchProcess):
        return next((word for word in process.cmdline() if word.endswith("/api")), None)
