"""The job that a `wrap` is given."""

from collections.abc import Callable, Mapping
from typing import Any

from podllm.config import Settings
from podllm.jobs import limits, routes
from podllm.jobs.caller import HEADERS_FIELD, Caller
from podllm.jobs.prompts import PromptView, find_prompts
from podllm.jobs.shape import BODY_NAMES, ROUTE_NAMES, JobShape, first_of
from podllm.jobs.texts import TextView
from podllm.jobs.wrap.chunks import answer_texts

_DEFAULTS = Settings()


class JobView(dict[str, Any]):
    """The job's own `{"id", "input"}`, and what is the same for every shape of job."""

    request_id: str
    """The caller's `X-Request-Id`, or else the job's id."""
    headers: Mapping[str, str]
    """Of the HTTP request, by name in any case. RunPod's queue passes none on."""
    cache_salt: str | None = None
    """Set it for each caller: jobs share cached prompts only if it is the same."""

    def __init__(self, job: Mapping[str, Any] = {}) -> None:
        super().__init__(job)
        caller = Caller.of(self)
        self.pop(HEADERS_FIELD, None)  # A wrap may log or store the job.
        self.request_id, self.headers = caller.request_id, caller.headers
        self._settings = _DEFAULTS
        self._usage: Callable[[], dict[str, int]] = lambda: {"input": 0, "output": 0}
        self._texts_read = False

    @property
    def route(self) -> str | None:
        """The route that an OpenAI job names, and None for a native job."""
        if not JobShape.of(self.get("input"), self._settings).names_route:
            return None
        return str(first_of(self["input"], ROUTE_NAMES) or routes.CHAT)

    @property
    def prompts(self) -> list[PromptView]:
        """Empty on a route that continues no prompt, or in a job that will be refused."""
        job_input, route = self.get("input"), self.route
        holder = first_of(job_input or {}, BODY_NAMES) if route else job_input
        if not isinstance(holder, dict):
            return []
        for field in ("prompt", "messages"):
            many = holder.get(field)
            if isinstance(many, list) and many and type(many[0]) in (str, list):
                limits.check_sequences(field, len(many), 1, self._settings)
        return find_prompts(route, holder)

    def texts_in(self, chunk: Any) -> list[TextView]:
        """A chunk's answers and reasoning: in a stream, what is new."""
        self._texts_read = True
        return list(answer_texts(chunk))

    @property
    def usage(self) -> dict[str, int]:
        """The `input` and `output` tokens so far, of every answer that was asked for."""
        return self._usage()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle is the plain job: the rest belongs to the running one."""
        return dict, (dict(self),)


def running_view(
    job: Mapping[str, Any], settings: Settings, usage: Callable[[], dict[str, int]]
) -> JobView:
    view = JobView(job)
    view._settings, view._usage = settings, usage
    return view


def were_texts_read(job: JobView) -> bool:
    return job._texts_read
