"""Writes a native job's chunks."""

import asyncio
import time
from collections.abc import Callable, Iterable
from statistics import fmean
from typing import Any

from podllm.config import Settings
from podllm.jobs.engine_protocol import Delta, Engine
from podllm.jobs.formats.native.request import NativeRequest
from podllm.jobs.formats.native.sequences import Sequences
from podllm.jobs.service import MAX_CHUNK_BYTES, check_result_size
from podllm.jobs.stream import Backlog

Chunk = dict[str, Any]

_CHOICE_BYTES = 160  # A choice's keys, with nothing in them.
_ENVELOPE_BYTES = 20_000  # Usage, metrics and warnings.


class NativeGeneration:
    """Generates a native job's samples, and writes them as one chunk or as a `Stream`."""

    def __init__(
        self,
        request: NativeRequest,
        engine: Engine,
        settings: Settings,
        worker_metrics: Callable[[], Chunk],
    ) -> None:
        self._request, self._settings, self._worker_metrics = request, settings, worker_metrics
        self._usage = {"input": 0, "output": 0}
        self._sequences = Sequences(request, engine, settings)
        self._streams = self._sequences.streams
        self._reasons: dict[int, str] = {}
        self._seq = 0
        self._cached_tokens = 0
        self._densities: list[float] = []
        self._began = time.monotonic()
        self._first_token: float | None = None

        one_prompt = len(request.prompts) == 1
        self._always_listed = range(request.sampling.n if one_prompt else 0)
        self._choice_bytes = 0 if one_prompt else _CHOICE_BYTES
        fixed = _ENVELOPE_BYTES + _CHOICE_BYTES * len(self._always_listed)
        self._room = max(MAX_CHUNK_BYTES - fixed, _ENVELOPE_BYTES)

    async def whole(self) -> Chunk:
        deltas: list[Delta] = []
        size = 0

        def gather(delta: Delta) -> None:
            nonlocal size
            deltas.append(self._measured(delta))
            size += delta.size()
            check_result_size(size, self._settings.max_result_bytes)

        await asyncio.create_task(self._sequences.run(gather))  # A task has a context of its own.
        return self._chunk(deltas)

    async def generate(self, backlog: Backlog[Delta]) -> None:
        held: list[Delta] = []

        def receive(delta: Delta) -> None:
            if self._streams:
                backlog.check_size()
                self._queue(self._measured(delta), backlog)
            else:
                held.append(self._measured(delta))

        await self._sequences.run(receive)
        for delta in held:
            self._queue(delta, backlog)

    async def write_chunk(self, backlog: Backlog[Delta]) -> Chunk:
        return self._chunk(backlog.take(self._room))

    def usage(self) -> dict[str, int]:
        """Return what the last chunk says or, short of that, what has been generated."""
        if self._is_complete():
            return dict(self._usage)
        output = max(self._usage["output"], self._sequences.scope.usage_so_far()["output"])
        return {"input": self._sequences.total_input_tokens, "output": output}

    def _is_complete(self) -> bool:
        return len(self._reasons) == len(self._request.prompts) * self._request.sampling.n

    def _measured(self, delta: Delta) -> Delta:
        if self._first_token is None and delta.tokens:
            self._first_token = delta.first_token_at or time.monotonic()
        self._cached_tokens += delta.cached_tokens
        if delta.attention_density is not None:
            self._densities.append(delta.attention_density)
        return delta

    def _queue(self, delta: Delta, backlog: Backlog[Delta]) -> None:
        size = delta.size() + self._choice_bytes
        if size > self._room and delta.divisible:
            for half in delta.halves():
                self._queue(half, backlog)
        else:
            # An answer that comes whole counts as no tokens, so that no batch size cuts it.
            backlog.add(delta, delta.tokens if self._streams else 0, size)

    def _chunk(self, deltas: Iterable[Delta]) -> Chunk:
        choices = {index: self._choice(index) for index in self._always_listed}
        for delta in deltas:
            if delta.index not in choices:
                choices[delta.index] = self._choice(delta.index)
            self._extend(choices[delta.index], delta)
        for choice in choices.values():
            choice["text"] = "".join(choice["tokens"])
            if not self._streams:
                choice["tokens"] = [choice["text"]]
        self._usage["input"] = self._sequences.total_input_tokens
        chunk: Chunk = {
            "seq": self._seq,
            "choices": [choices[index] for index in sorted(choices)],
            "usage": dict(self._usage),
        }
        self._seq += 1
        if self._request.own.return_token_ids and not self._request.own.stream:
            self._add_usage_per_prompt(chunk["choices"])
        if self._is_complete():
            warnings = filter(None, [*self._request.warnings, self._sequences.length_warning])
            if texts := list(warnings):
                chunk["warnings"] = texts
            if self._settings.use_full_metrics:
                chunk["metrics"] = self._metrics()
        return chunk

    def _choice(self, index: int) -> Chunk:
        return {
            "index": index,
            "prompt_index": index // self._request.sampling.n,
            "text": "",
            "tokens": [],
            "finish_reason": self._reasons.get(index),
        } | {name: [] for name in self._sequences.list_names}

    def _extend(self, choice: Chunk, delta: Delta) -> None:
        self._usage["output"] += delta.tokens
        if delta.text:
            choice["tokens"].append(delta.text)
        for name, values in delta.lists.items():
            choice.setdefault(name, []).extend(values)
        choice.update(delta.parts)
        if delta.finish_reason:
            choice["finish_reason"] = self._reasons[delta.index] = delta.finish_reason
        if delta.error:
            choice["error"] = delta.error.body()["error"]

    def _add_usage_per_prompt(self, choices: list[Chunk]) -> None:
        n = self._request.sampling.n
        for position, tokens in enumerate(self._sequences.input_tokens):
            samples = choices[position * n : (position + 1) * n]
            output = sum(len(sample["token_ids"]) for sample in samples)
            samples[0]["usage"] = {"input": tokens, "output": output}

    def _metrics(self) -> Chunk:
        now = time.monotonic()
        seconds = now - self._began
        return {
            "first_token_ms": round(((self._first_token or now) - self._began) * 1000, 1),
            "total_ms": round(seconds * 1000, 1),
            "tokens_per_s": round(self._usage["output"] / seconds, 1),
            "cached_tokens": self._cached_tokens,
            **self._worker_metrics(),
        } | ({"attention_density": round(fmean(self._densities), 3)} if self._densities else {})
