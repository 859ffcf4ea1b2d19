"""Finds, fetches and reads the model's files in children, while this process imports vLLM."""

import logging
import multiprocessing
import time
from collections.abc import Sequence
from contextlib import ExitStack

from rich import filesize

from podllm.engine.start.clock import StartupClock
from podllm.errors import StartupError
from podllm.models.download import Download, wait_for_download
from podllm.models.head_start import fetch_if_harmless, read_ahead
from podllm.models.locate import CacheDirs, ResolvedModel, locate_all
from podllm.models.refs import ModelRef
from podllm.system.processes import Forked

log = logging.getLogger(__name__)
_LOG_PROGRESS_EVERY = 10

Outcomes = list[ResolvedModel | StartupError]


class Weights(ExitStack):
    """Leaving the `with` block ends the children at once. A later start resumes a download."""

    _early: Forked[bool] | None = None

    def search(
        self, refs: Sequence[ModelRef], caches: CacheDirs, *, fetch: bool, read: bool
    ) -> Forked[Outcomes]:
        """Begin the search. With `fetch`, the weights follow as soon as all files are found."""
        if not fetch:
            return self.enter_context(Forked(lambda: locate_all(refs, caches)))
        receiver, sender = map(self.enter_context, multiprocessing.Pipe(duplex=False))

        def search() -> Outcomes:
            sender.send(outcomes := locate_all(refs, caches))
            return outcomes

        def head_start() -> bool:
            outcomes = receiver.recv()
            if any(isinstance(outcome, StartupError) for outcome in outcomes):
                return False
            if any(resolved.pending for resolved in outcomes):
                return fetch_if_harmless(outcomes)  # What is written stays in the page cache.
            if read:
                read_ahead(outcomes)
            return True

        self._early = self.enter_context(Forked(head_start))
        return self.enter_context(Forked(search))

    def fetch(self, found: Sequence[ResolvedModel], clock: StartupClock) -> None:
        """Time in which the download moves does not count against the deadline."""
        total = sum(transfer.file.size for resolved in found for transfer in resolved.pending)
        seen, moved, logged = 0, time.monotonic(), 0.0

        def watch(done: int) -> None:
            nonlocal seen, moved, logged
            now = time.monotonic()
            if done > seen:
                clock.extend(now - moved)
                seen, moved = done, now
            if now - logged > _LOG_PROGRESS_EVERY:
                log.info("Downloading: %s of %s", filesize.decimal(done), filesize.decimal(total))
                logged = now

        with clock.phase("download"):
            if not (self._early and wait_for_download(self._early, found, watch)):
                with Download(found) as download:
                    download.wait(watch)
