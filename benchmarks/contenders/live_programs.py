"""Programs that keep an engine loaded, and time the offline load whenever they are asked to.

Loads can then alternate closely, so that a change in the host's speed falls on every contender.
"""

import json
import sys
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import asdict
from multiprocessing.connection import Client, Connection, Listener

from benchmarks.conditions import HANG_TIMEOUT_S, Conditions
from benchmarks.contenders.engine_facts import Facts, require_same_engine
from benchmarks.loads import OFFLINE, OFFLINE_WARM_UP, Figures, Generate, time_offline_load
from tests.support.process import Process

_READY = "Waiting for loads."


class Programs:
    """Starts each program when it is first needed, and ends them all with `close`."""

    def __init__(self) -> None:
        self._running: dict[str, tuple[Process, Connection]] = {}
        self._facts: Facts = {}
        self._stack = ExitStack()

    def measure(self, name: str, contender: str, conditions: Conditions) -> Figures:
        if name not in self._running:
            self._running[name] = self._start(name, conditions)
        program, connection = self._running[name]
        try:
            connection.send(contender)
            figures: Figures = connection.recv()
        except (EOFError, OSError):
            program.wait()
            raise RuntimeError(f"{contender} failed:\n{program.log}") from None
        return figures

    def close(self) -> None:
        self._running.clear()
        self._facts = {}
        self._stack.close()

    def _start(self, name: str, conditions: Conditions) -> tuple[Process, Connection]:
        address = f"{self._stack.enter_context(tempfile.TemporaryDirectory())}/loads"
        program = Process("-m", f"{__package__}.{name}", json.dumps(asdict(conditions)), address)
        self._stack.enter_context(program).wait_for(_READY, HANG_TIMEOUT_S)
        connection = self._stack.enter_context(Client(address))
        earlier, self._facts = self._facts, connection.recv()
        require_same_engine(earlier, self._facts)
        return program, connection


def given_conditions() -> Conditions:
    return Conditions(**json.loads(sys.argv[1]))


def serve_loads(contenders: Mapping[str, Generate], facts: Facts) -> None:
    """Warm each contender up, and then answer each one's name with its figures."""
    scale = given_conditions().scale
    for generate in contenders.values():
        time_offline_load(generate, OFFLINE_WARM_UP.scaled(scale))
    with Listener(sys.argv[2]) as listener, suppress(EOFError):
        print(_READY, flush=True)
        caller = listener.accept()
        caller.send(facts)
        while True:
            caller.send(time_offline_load(contenders[caller.recv()], OFFLINE.scaled(scale)))
