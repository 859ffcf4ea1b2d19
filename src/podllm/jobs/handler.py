"""The one handler. A job is read, checked, generated and paced here; a job loop delivers it."""

import logging
from contextlib import aclosing
from functools import partial

from podllm.config import Settings
from podllm.errors import PodllmError, ServerError
from podllm.jobs import sse
from podllm.jobs.caller import Caller
from podllm.jobs.engine_protocol import Engine, current_trace
from podllm.jobs.formats.native.answer import NativeAnswer
from podllm.jobs.formats.native.input import NativeRequest, read_batching
from podllm.jobs.formats.openai.answer import OpenAIAnswer
from podllm.jobs.formats.openai.stream import JoinedEvents
from podllm.jobs.reading import parse_job, read_request
from podllm.jobs.service import Handler, Job, Reply, encode_chunk
from podllm.jobs.shape import JobShape
from podllm.jobs.stream import pace
from podllm.jobs.wrap import Chunks, Wrap, wrapped
from podllm.jobs.wrap.view import running_view
from podllm.system import strict_json
from podllm.system.logs import current_request_id
from podllm.system.memory import release_memory_soon

logger = logging.getLogger(__name__)

Answer = NativeAnswer | OpenAIAnswer


class JobService:
    """The `Service` that answers jobs with an engine."""

    def __init__(self, engine: Engine, settings: Settings, wrap: Wrap | None = None) -> None:
        self._engine = engine
        self._settings = settings
        self._wrap = wrap
        self._running: set[object] = set()
        self._pace = partial(pace, settings=settings, running_jobs=self._running)
        self.room = engine.room
        self.start = engine.start
        self.wait_broken = engine.wait_broken
        self.metrics = engine.metrics
        self.stop = engine.stop

    def reply(self, job: Job) -> Reply:
        shape = JobShape.of(job.get("input"), self._settings)
        caller, usage = Caller.of(job), {"input": 0, "output": 0}
        chunks = self._run(job, shape, caller, usage)
        encode = encode_chunk if self._wrap else strict_json.dumps_plain
        return Reply(chunks, shape.delivery, shape.error_chunk, usage, caller.request_id, encode)

    async def _run(
        self, job: Job, shape: JobShape, caller: Caller, usage: dict[str, int]
    ) -> Chunks:
        self._running.add(token := object())
        current_request_id.set(caller.request_id)
        current_trace.set(caller.trace)
        answers: list[Answer] = []  # A wrap may ask for several.
        try:
            job = await parse_job(job, self._settings)
            if self._wrap is None:
                chunks = self._answer(job, answers)
            else:
                view = running_view(job, self._settings, lambda: _total_usage(answers))
                chunks = wrapped(self._wrap, view, shape, lambda job: self._answer(job, answers))
                if shape.sse:
                    chunks = self._pace(JoinedEvents(chunks), read_batching(job["input"]))
            async with aclosing(chunks):
                async for chunk in chunks:
                    if shape.raw or not shape.sse:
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
            usage.update(_total_usage(answers))
            self._running.remove(token)
            release_memory_soon()

    async def _answer(self, job: Job, answers: list[Answer]) -> Chunks:
        engine, settings = self._engine, self._settings
        shape = JobShape.of(job.get("input"), settings)
        request = await read_request(job.get("input"), shape, settings, engine.model)
        answer = (
            NativeAnswer(request, engine, settings, self._running)
            if isinstance(request, NativeRequest)
            else OpenAIAnswer(request, engine, settings)
        )
        answers.append(answer)
        if not shape.stream:
            yield await answer.whole()
            return
        batching = read_batching(job["input"])
        if isinstance(answer, NativeAnswer):
            chunks = self._pace(answer, batching)
        elif self._wrap is None:
            chunks = self._pace(answer.stream(batching), batching)
        else:  # A wrap sees each event, parsed. What it yields is paced afterwards.
            chunks = sse.parsed(answer.events())
        async with aclosing(chunks):
            async for chunk in chunks:
                yield chunk


def _total_usage(answers: list[Answer]) -> dict[str, int]:
    each = [answer.usage() for answer in answers]
    return {side: sum(usage[side] for usage in each) for side in ("input", "output")}


def failing_handler(error: PodllmError, settings: Settings) -> Handler:
    """Answers every job with `error`, in the form that its caller reads."""

    async def fail() -> Chunks:
        raise error.with_traceback(None)
        yield

    def reply(job: Job) -> Reply:
        shape = JobShape.of(job.get("input"), settings)
        return Reply(
            fail(), shape.delivery, shape.error_chunk, request_id=Caller.of(job).request_id
        )

    return reply
