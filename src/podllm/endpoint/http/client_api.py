"""RunPod's routes for clients. Each handler's docstring is its text in `/docs`."""

from aiohttp import web
from msgspec import Raw

from podllm.endpoint.http.bodies import read_object
from podllm.endpoint.http.responses import json_response
from podllm.endpoint.http.submission import Submitter, read_submission
from podllm.endpoint.queue.record import JobRecord, Status
from podllm.errors import InvalidRequest
from podllm.system.safe_fetch import HostRule

WAIT_MS = range(1000, 300_001)
_DEFAULT_WAIT_MS = 90_000
_STREAM_HOLD = 1.0
"""Seconds for which `/stream` waits for news, so that a client need not pause between polls."""


class ClientApi:
    def __init__(self, submitter: Submitter, webhook_rule: HostRule) -> None:
        self._submitter = submitter
        self._queue = submitter.queue
        self._webhook_rule = webhook_rule

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/run", self.run),
            web.post("/runsync", self.runsync),
            web.get("/status/{id}", self.status, allow_head=False),
            web.get("/status-sync/{id}", self.status_sync, allow_head=False),
            web.get("/stream/{id}", self.stream, allow_head=False),
            web.post("/cancel/{id}", self.cancel),
            web.post("/retry/{id}", self.retry),
            web.post("/purge-queue", self.purge_queue),
            web.get("/health", self.health),
        ]

    async def run(self, request: web.Request) -> web.Response:
        """Queue a job and return its id."""
        return json_response((await self._submit(request, sync=False)).report())

    async def runsync(self, request: web.Request) -> web.Response:
        """Queue a job and return it finished, or its id and status when the wait runs out."""
        wait = _read_wait(request, _DEFAULT_WAIT_MS)
        job = await self._submit(request, sync=True)
        try:
            return await self._report(job, wait)
        except BaseException:
            if not job.webhook:  # The caller has left without the id, so no one can ever ask.
                self._queue.cancel(job)
            raise

    async def status(self, request: web.Request) -> web.Response:
        """A job's status, and its output or error once it has ended."""
        return await self._report(self._find(request), _read_wait(request, 0))

    async def status_sync(self, request: web.Request) -> web.Response:
        """The job once it has ended, or its id and status when the wait runs out."""
        return await self._report(self._find(request), _read_wait(request, _DEFAULT_WAIT_MS))

    async def stream(self, request: web.Request) -> web.Response:
        """The chunks not yet read. Ask until the status is final and the list is empty."""
        job = self._find(request)
        await job.changed.wait_until(job.has_updates, _STREAM_HOLD)
        chunks = self._queue.take_chunks(job)
        if not chunks:
            self._queue.mark_read(job)
        stream = [{"output": Raw(chunk)} for chunk in chunks]
        return json_response({"status": job.status, "stream": stream})

    async def cancel(self, request: web.Request) -> web.Response:
        """Stop a job. One that has already ended keeps its status."""
        job = self._find(request)
        self._queue.cancel(job)
        return json_response(job.receipt())

    async def retry(self, request: web.Request) -> web.Response:
        """Queue a FAILED or TIMED_OUT job again, under the same id."""
        job = self._find(request)
        self._queue.retry(job)
        return json_response(job.receipt())

    async def purge_queue(self, _request: web.Request) -> web.Response:
        """Cancel every waiting job. Running jobs go on."""
        return json_response({"removed": self._queue.purge(), "status": "completed"})

    async def health(self, _request: web.Request) -> web.Response:
        """Counts of jobs and workers."""
        queue = self._queue
        jobs = {
            "completed": queue.outcomes[Status.COMPLETED],
            "failed": queue.outcomes[Status.FAILED] + queue.outcomes[Status.TIMED_OUT],
            "inProgress": len(queue.running),
            "inQueue": len(queue.waiting),
            "retried": queue.retried,
        }
        idle = queue.ready and not queue.failure and not queue.running
        workers = {"idle": int(idle), "running": int(bool(queue.running))}
        return json_response({"jobs": jobs, "workers": workers})

    async def _submit(self, request: web.Request, *, sync: bool) -> JobRecord:
        limit = self._queue.limits.request_bytes if sync else self._queue.limits.run_bytes
        submission = read_submission(await read_object(request, limit, self._queue))
        if submission.webhook:
            try:
                self._webhook_rule.check_url(submission.webhook)
            except InvalidRequest as refusal:
                raise InvalidRequest(f"webhook: {refusal.message}", "webhook") from None
        return self._submitter.submit(request, submission, sync=sync)

    def _find(self, request: web.Request) -> JobRecord:
        return self._queue.find(request.match_info["id"])

    async def _report(self, job: JobRecord, wait: float) -> web.Response:
        if wait:
            await job.changed.wait_until(job.has_ended, wait)
        if job.has_ended():
            self._queue.mark_read(job)
            if self._queue.limits.remove_when_read:
                self._queue.remove(job)
        return json_response(job.report())


def _read_wait(request: web.Request, default_ms: int) -> float:
    """Return the `wait` of the query, in seconds."""
    text = request.query.get("wait")
    if text is None:
        return default_ms / 1000
    if not (text.isdecimal() and len(text) < 10 and int(text) in WAIT_MS):
        raise InvalidRequest(
            f"wait must be {WAIT_MS[0]} to {WAIT_MS[-1]} milliseconds, got {text[:20]!r}.", "wait"
        )
    return int(text) / 1000
