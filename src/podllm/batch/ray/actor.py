"""What runs on each of Ray's actors: an engine that answers groups of rows."""

import os
import pickle
import time
from collections import Counter
from dataclasses import replace
from typing import Any

from podllm.batch.answering import answer_group
from podllm.batch.display import say
from podllm.batch.identity import decides_answers, revisions_of
from podllm.batch.options import BatchOptions
from podllm.batch.reading.row import Row
from podllm.batch.results import Result
from podllm.client import Connection, LocalEngine
from podllm.config.aliases import variables
from podllm.config.known import is_option
from podllm.config.resolve import LIBRARY_PREFIXES
from podllm.errors import PodllmError, ServerError

Block = dict[str, Any]
"""One of Ray's rows: a group, its results, or the error that ends the run."""

_ENGINE_RESTARTS = 2
_THIS_MACHINE_ONLY = ("VLLM_HOST_IP", *variables("podllm_api_key"))


def pack(content: object) -> Block:
    """Pickle a value or an error into a block. Ray would bury a raised error's message."""
    return {"content": [pickle.dumps(content)]}


def unpack(packed: bytes) -> Any:
    if isinstance(content := pickle.loads(packed), PodllmError):
        raise content
    return content


class Actor:
    """Ray replaces a lost actor and hands its groups out again. An actor replaces a dead engine."""

    def __init__(self, options: BatchOptions) -> None:
        self._options = options
        self._restarts = 0
        self._under_way: Counter[Connection] = Counter()
        self._failure: PodllmError | None = None
        self._start_engine()

    async def __call__(self, block: Block) -> Block:
        began = time.monotonic()
        try:
            rows = [row for content in block["content"] for row in unpack(content)]
            return pack((*await self._answer(rows), time.monotonic() - began))
        except PodllmError as error:
            return pack(error)

    async def _answer(self, rows: list[Row]) -> tuple[list[Result], dict[str, str]]:
        """Return the results, and the revisions of the model that gave them."""
        while not self._failure:
            connection, revisions = self._connection, self._revisions
            self._under_way[connection] += 1
            try:
                return await answer_group(connection, rows, self._options.defaults), revisions
            except ServerError as error:
                # Every group under way fails with its engine. The first to notice acts.
                if connection is self._connection and not self._failure:
                    self._replace_engine(error)
            finally:
                # Ray's actors have no async shutdown hook, so the last group closes the connection.
                self._under_way[connection] -= 1
                if not self._under_way[connection]:
                    await connection.close()
        raise self._failure

    def _replace_engine(self, cause: PodllmError) -> None:
        self._engine.close()
        if self._restarts == _ENGINE_RESTARTS:
            self._failure = cause
        else:
            say(f"{cause.message} Starting another.")
            self._restarts += 1
            self._start_engine()

    def _start_engine(self) -> None:
        try:
            options = self._options
            self._engine = LocalEngine(options.engine, _environment(options), wrap=options.wrap)
            self._connection = self._engine.connect()
            self._revisions = revisions_of(self._engine.paths)
        except PodllmError as error:
            self._failure = error


def for_actors(options: BatchOptions) -> BatchOptions:
    """Keep only the variables of podllm, vLLM and the hub, since others may hold any secret."""
    environ = {
        name: value
        for name, value in options.environ.items()
        if (is_option(name) or name.startswith(LIBRARY_PREFIXES)) and name not in _THIS_MACHINE_ONLY
    }
    return replace(options, environ=environ)


def _environment(options: BatchOptions) -> dict[str, str]:
    """Merge the node's variables over the command's, except those that decide the answers."""
    return options.environ | {
        name: value
        for name, value in os.environ.items()
        if name not in ("VLLM_EXTRA_ARGS", "VLLM_CONFIG_FILE")
        and not (is_option(name) and decides_answers(name.lower()))
    }
