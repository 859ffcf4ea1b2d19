"""Waits for an endpoint's first answer, and finds the cause when none comes."""

import asyncio
import re
import time
from collections import Counter, deque
from dataclasses import dataclass

from podllm.client.job import Job, JobFailed
from podllm.client.management import Api, Json
from podllm.client.packing import encode
from podllm.client.target import Target
from podllm.client.transport import Transport
from podllm.deploy import endpoints, worker_logs
from podllm.deploy.stock_start import INSTALL_FAILED
from podllm.errors import InvalidRequest, PodllmError, ServerError, StartupError, read_error
from podllm.system.tasks import task_group

_QUESTIONS: dict[str, Json] = {
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 16},
    "/v1/completions": {"prompt": "Once upon a time", "max_tokens": 16},
    "/v1/embeddings": {"input": "Hi"},
}
_LINES_SHOWN = 25
# RunPod restarts a container that exits, and may go on calling it running. A worker that stays
# up to tell its callers the cause looks healthy too. So only the log shows a failed start.
_START_FAILED = re.compile(rf"^{INSTALL_FAILED}$|ERROR.{{,80}}are answered with this error for")
_STARTING, _READY = re.compile(r"podllm \S+ is starting\."), "Ready in "
_MOST_STARTS = 2
"""Of one worker, without its getting ready. A restart may cure a fault of the host."""


@dataclass(frozen=True)
class Question:
    """An OpenAI request that the endpoint has answered."""

    route: str
    body: Json


async def ask_first(target: Target) -> Question | None:
    """Return the first question that is answered, or None if the model takes none of them."""
    balanced = target.is_load_balancer
    async with Transport(target) as transport:
        if balanced:
            await _wait_for_a_worker(transport)
        for route, body in _QUESTIONS.items():
            try:
                answer = await _ask(transport, route, body)
            except InvalidRequest as refusal:
                if refusal.code in (401, 403) or (refusal.param == "endpoint" and not balanced):
                    raise
            else:
                return Question(route, {"model": answer.get("model"), **body})
    return None


async def _wait_for_a_worker(transport: Transport) -> None:
    """Ping a load balancer, which starts a worker and refuses calls until that is ready."""
    while True:
        try:
            await transport.fetch("GET", "/ping")
            return
        except (InvalidRequest, ServerError) as refusal:
            if refusal.code in (401, 403):
                raise
        await asyncio.sleep(worker_logs.POLL_SECONDS)


async def _ask(transport: Transport, route: str, body: Json) -> Json:
    if transport.target.is_load_balancer:
        return await transport.call("POST", route, encode(body))
    # As a job, because RunPod's edge cuts a call to /openai that waits for a cold start.
    job_input = {"openai_route": route, "openai_input": body}
    try:
        async with Job(transport, encode({"input": job_input})) as job:
            output = await job.result()
    except JobFailed as failure:
        raise failure.error from None
    if not output or not isinstance(output[0], dict):
        raise ServerError(f"The endpoint does not answer as podllm does: {output!r:.300}")
    return output[0]


async def _prove(target: Target) -> Question | None:
    """Get a first answer, and then one by the very call that the printed examples make."""
    question = await ask_first(target)
    if question and not target.is_load_balancer:
        route = f"/openai{question.route}"
        async with Transport(target) as transport:
            answer = await transport.call("POST", route, encode(question.body))
        if answer.get("error"):  # RunPod may send one with status 200.
            raise ServerError(f"A job is answered, but not {route}: {read_error(answer).message}")
    return question


class _WorkerFailed(Exception):
    """Its argument is the worker's id."""


class StartWatch:
    """Follows the workers' state and logs while the first answer is awaited.

    `replaced` holds the workers that were up before an update. It is None for a new endpoint.
    """

    def __init__(self, api: Api, endpoint: Json, replaced: list[Json] | None) -> None:
        self._api, self._endpoint = api, endpoint
        self._is_update = replaced is not None
        self._replaced = {(worker["id"], worker.get("version")) for worker in replaced or ()}
        self._began = time.monotonic()
        self._workers: list[Json] | None = None
        self._logs: dict[str, deque[str]] = {}
        self._starts = Counter[str]()
        self._saw_old = False

    async def first_answer(self, target: Target, seconds: float) -> Question | None:
        try:
            async with asyncio.timeout(seconds), task_group() as tasks:
                watching = tasks.create_task(self._watch())
                question = await (
                    self._ask_new_worker(target) if self._is_update else _prove(target)
                )
                watching.cancel()
        except _WorkerFailed as failure:
            raise StartupError(await self._explain_failure(str(failure))) from None
        except TimeoutError:
            raise ServerError(self._explain_silence(seconds)) from None
        return question

    async def _ask_new_worker(self, target: Target) -> Question | None:
        """Ask while only workers on the new settings are up, since no answer names its worker."""
        has_failed = False
        while True:
            self._saw_old = False
            await self._look()
            # A worker that has just left the list may still take a job with its last poll.
            await asyncio.sleep(2 * worker_logs.POLL_SECONDS)
            if self._saw_old:
                continue
            # The job may wake an old worker that FlashBoot had put to sleep, so look again.
            try:
                question = await _prove(target)
            except PodllmError:
                await self._look()
                if has_failed and not self._saw_old:  # One failure is too little to undo on.
                    raise
                has_failed = not self._saw_old
            else:
                if await self._look() and not self._saw_old:
                    return question

    async def _look(self) -> list[Json]:
        """Take in the workers' state now, and return those that are placed."""
        self._on_workers(workers := await endpoints.list_workers(self._api, self._endpoint))
        return endpoints.placed(workers)

    def _is_old(self, worker: Json) -> bool:
        """Whether it has earlier settings. RunPod's own flag may lag behind an update."""
        return worker.get("isStale") or (worker["id"], worker.get("version")) in self._replaced

    async def _watch(self) -> None:
        try:
            await worker_logs.follow(
                self._api, self._endpoint, _LINES_SHOWN, self._on_line, self._on_workers
            )
        except PodllmError as error:
            print(f"The workers cannot be watched. {error.message}", flush=True)

    def _on_workers(self, workers: list[Json]) -> None:
        state = endpoints.describe_workers(workers)
        if self._workers is None or state != endpoints.describe_workers(self._workers):
            print(f"{time.monotonic() - self._began:5.0f} s  workers: {state}", flush=True)
        self._workers = workers
        self._saw_old |= any(map(self._is_old, endpoints.placed(workers)))
        placed = endpoints.placed(self._current())
        if placed and all(worker["status"] == "UNHEALTHY" for worker in placed):
            raise _WorkerFailed(placed[0]["id"])

    def _on_line(self, worker_id: str, line: str) -> None:
        if any(worker["id"] == worker_id for worker in self._current()):
            self._logs.setdefault(worker_id, deque(maxlen=_LINES_SHOWN)).append(line)
            self._starts[worker_id] += bool(_STARTING.search(line))
            if _READY in line:
                del self._starts[worker_id]
            if _START_FAILED.search(line.strip()) or self._starts[worker_id] > _MOST_STARTS:
                raise _WorkerFailed(worker_id)

    def _current(self) -> list[Json]:
        return [worker for worker in self._workers or [] if not self._is_old(worker)]

    async def _explain_failure(self, worker_id: str) -> str:
        try:
            lines = await worker_logs.recent_lines(
                self._api, self._endpoint, worker_id, _LINES_SHOWN
            )
        except PodllmError as error:
            lines = [*self._logs.get(worker_id, ()), error.message]
        return _with_log(f"Worker {worker_id} failed to start.", lines)

    def _explain_silence(self, seconds: float) -> str:
        workers = self._workers or []
        message = f"No answer within {seconds:g} s. Workers: {endpoints.describe_workers(workers)}."
        if any(map(self._is_old, endpoints.placed(workers))):
            message += " RunPod has yet to replace those on the old settings."
        elif workers and not endpoints.placed(workers):
            message += " RunPod has no such GPU free; --gpu takes several pools, between commas."
        return _with_log(message, list(next(reversed(self._logs.values()), ())))


def _with_log(message: str, lines: list[str]) -> str:
    return "\n  ".join([f"{message} The log ends:", *lines]) if lines else message
