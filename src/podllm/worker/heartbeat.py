"""Tells the platform which jobs this worker holds.

The pings come from a process, because a thread would fall silent while a long call holds the
interpreter's lock. It runs this file as a script, to skip the worker's imports.
"""

import os
import sys
import tempfile
import time
import zlib
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field

from podllm.system.processes import KeptRunning, read_payload

MOST_JOBS = 300
"""The most that RunPod's own workers name in a ping. Their ids fit Cloudflare's URL of 16 kB."""


@dataclass(frozen=True)
class Ping:
    """Where heartbeats go, and how often."""

    url: str
    api_key: str = field(repr=False)
    seconds: float
    sdk_version: str


class Heartbeat:
    """Runs the pinging process. It reads the job ids from a file, so an update never blocks."""

    def __init__(self, ping: Ping) -> None:
        self._file = _anonymous_file()
        self.set_jobs([])
        self._child = KeptRunning("heartbeat", [__file__], [asdict(ping), self._file], self._file)

    def set_jobs(self, job_ids: Iterable[str]) -> None:
        ids = ",".join(job_ids).encode()
        os.pwrite(self._file, b"%08x%b\n" % (zlib.crc32(ids), ids), 0)

    def close(self) -> None:
        self._child.kill()
        self._child.process.wait()
        os.close(self._file)


def _anonymous_file() -> int:
    if hasattr(os, "memfd_create"):  # Works on a full disk too.
        return os.memfd_create("podllm-jobs")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _read_job_ids(file: int) -> str:
    """Read the ids, again if the checksum shows that a write was under way."""
    while True:
        line = os.pread(file, os.fstat(file).st_size, 0).partition(b"\n")[0]
        if line[:8] == b"%08x" % zlib.crc32(line[8:]):
            return line[8:].decode()


def _beat(ping: Ping, file: int) -> None:
    import requests  # As the SDK's heartbeat does; the worker itself has no need of it.

    session = requests.Session()
    session.headers["Authorization"] = ping.api_key
    while True:
        began = time.monotonic()
        query = {"job_id": _read_job_ids(file) or None, "runpod_version": ping.sdk_version}
        pause = ping.seconds
        try:
            session.get(ping.url, params=query, timeout=max(ping.seconds, 1)).raise_for_status()
        except requests.RequestException as error:
            print(f"A heartbeat failed ({type(error).__name__}).", file=sys.stderr, flush=True)
            pause /= 4
        time.sleep(max(0, began + pause - time.monotonic()))
        if time.monotonic() - began > ping.seconds + 1:
            session.close()  # It was frozen, and its connection may have died meanwhile.


if __name__ == "__main__":
    ping, file = read_payload()
    _beat(Ping(**ping), file)
