"""The one handler. A job is read, checked, generated and paced here; a job loop delivers it."""

import logging
from contextlib import aclosing
from functools import partial

from podllm.config import Settings
from podllm.errors import PodllmError, ServerError
from podllm.jobs import sse
from podllm.jobs.caller import Caller
from podllm.jobs.engine_protocol import Engine, current_trace
from podllm.jobs.formats.native.generation import NativeGeneration
from podllm.jobs.formats.native.request import NativeRequest
from podllm.jobs.formats.openai.generation import RouteGeneration
from podllm.jobs.formats.openai.stream import JoinedEvents
from podllm.jobs.reading import parse_job, read_request
from podllm.jobs.service import Handler, Job, Reply, encode_chunk
from podllm.jobs.shape import JobShape
from podllm.jobs.stream import Batching, pace
from podllm.jobs.wrap import Chunks, Wrap, wrapped
from podllm.jobs.wrap.view import running_view
from podllm.system import strict_json
from podllm.system.logs import current_request_id
from podllm.system.memory import release_memory_soon

logger = logging.getLogger(__name__)

Generation = NativeGeneration | RouteGeneration


class JobService:
    """The `Service` that answers jobs with an engine."""

    def __init__(self, engine: Engine, settings: Settings, wrap: Wrap | None = None) -> None:
        self._engine = engine
        self._settings = settings
        self._wrap = wrap
        self._running: set[object] = set()
        self._pace = partial(pace, settings=settings, running_jobs=self._running)
        self.startup_seconds: dict[str, float] = {}
        """The start's phases, until a job's metrics have carried them."""
        self.room = engine.room
        self.start = engine.start
        self.wait_broken = engine.wait_broken
        self.metrics = engine.metrics
        self.stop = engine.stop

    def reply(self, job: Job) -> Reply:
        shape = JobShape.of(job.get("input"), self._settings)
        caller, usage = Caller.of(job), {"input": 0, "output": 0}
        chunks = self._run(job, shape, caller, usage, labels := dict[str, str]())
        encode = encode_chunk if self._wrap else strict_json.dumps_plain
        return Reply(
            chunks, shape.delivery, shape.error_chunk, usage, caller.request_id, encode, labels
        )

    async def _run(
        self,
        job: Job,
        shape: JobShape,
        caller: Caller,
        usage: dict[str, int],
        labels: dict[str, str],
    ) -> Chunks:
        self._running.add(token := object())
        current_request_id.set(caller.request_id)
        current_trace.set(caller.trace)
        made: list[Generation] = []  # A wrap may ask for several.
        try:
            job = await parse_job(job, self._settings)
            self._log_content(job, "input", job["input"])
            labels.update(shape.labels(job["input"], self._engine.model.names[0]))
            batching = Batching.read(job["input"]) if shape.sse else None
            if self._wrap is None:
                chunks = self._answer(job, made)
            else:
                view = running_view(job, self._settings, lambda: _total_usage(made))
                chunks = wrapped(self._wrap, view, shape, lambda job: self._answer(job, made))
                if batching:
                    chunks = self._pace(JoinedEvents(chunks), batching)
            if is_numbered := batching and batching.number_chunks:
                chunks = sse.numbered(chunks)
            async with aclosing(chunks):
                async for chunk in chunks:
                    self._log_content(job, "output", chunk)
                    if shape.raw or is_numbered or not shape.sse:
                        yield chunk
                    elif events := sse.parse_all(chunk):
                        yield events
        except PodllmError:
            raise
        except Exception as error:
            logger.exception("Job %s hit an unexpected error.", job.get("id"))
            raise ServerError(
                f"The worker hit an unexpected {type(error).__name__}. Its log has the details."
            ) from error
        finally:
            usage.update(_total_usage(made))
            self._running.remove(token)
            release_memory_soon()

    def _worker_metrics(self) -> dict[str, object]:
        phases, self.startup_seconds = self.startup_seconds, {}
        return {"running_jobs": len(self._running), **({"startup_s": phases} if phases else {})}

    def _log_content(self, job: Job, kind: str, content: object) -> None:
        """vLLM's own request log has prompts only at DEBUG, and none of a native job's."""
        if self._settings.enable_log_requests:
            logger.info("Job %s %s: %.10000r", job.get("id"), kind, content)

    async def _answer(self, job: Job, generations: list[Generation]) -> Chunks:
        """Read a job, generate its answer, and pace it into chunks."""
        engine, settings = self._engine, self._settings
        shape = JobShape.of(job.get("input"), settings)
        request = await read_request(job.get("input"), shape, settings, engine.model)
        generation = (
            NativeGeneration(request, engine, settings, self._worker_metrics)
            if isinstance(request, NativeRequest)
            else RouteGeneration(request, engine, settings)
        )
        generations.append(generation)
        if not shape.stream:
            yield await generation.whole()
            return
        batching = Batching.read(job["input"])
        if isinstance(generation, NativeGeneration):
            chunks = self._pace(generation, batching)
        elif self._wrap is None:
            chunks = self._pace(generation.stream(batching), batching)
        else:  # A wrap sees each event, parsed. What it yields is paced afterwards.
            chunks = sse.parsed(generation.events())
        async with aclosing(chunks):
            async for chunk in chunks:
                yield chunk


def _total_usage(generations: list[Generation]) -> dict[str, int]:
    each = [generation.usage() for generation in generations]
    return {side: sum(usage[side] for usage in each) for side in ("input", "output")}


def failing_handler(error: PodllmError, settings: Settings) -> Handler:
    """Return a handler that answers every job with `error`, in its caller's format."""

    async def fail() -> Chunks:
        raise error.with_traceback(None)
        yield

    def reply(job: Job) -> Reply:
        shape = JobShape.of(job.get("input"), settings)
        return Reply(
            fail(), shape.delivery, shape.error_chunk, request_id=Caller.of(job).request_id
        )

    return reply
