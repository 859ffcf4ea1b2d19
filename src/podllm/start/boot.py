"""Start-up, in order: the one place that wires the parts together.

Until the engine has forked, all of it runs on the main thread with no event loop.
"""

import asyncio
import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, aclosing, contextmanager, suppress
from importlib.metadata import version
from typing import Any

import uvloop

from podllm import engine
from podllm.config import Config, Settings, read_environment
from podllm.endpoint import Address, Endpoint
from podllm.engine.start.clock import StartupClock
from podllm.errors import HostError, PodllmError, StartupError
from podllm.jobs.handler import JobService, failing_handler
from podllm.jobs.service import Job
from podllm.jobs.wrap import Wrap
from podllm.system.event_loop import limit_wait_for_threads, new_event_loop, run_to_end
from podllm.system.json_logs import use_json_logs
from podllm.system.logs import configure_logging, redact
from podllm.system.signals import STOP_SIGNALS, Interruption, interrupted_by
from podllm.worker import FitnessChecks, RunPodQueue, answer_with_error, work, work_under_sdk
from podllm.worker.heartbeat import MOST_JOBS

logger = logging.getLogger(__name__)

_UNHEALTHY_SECONDS = 10.0
"""How long a load balancer is shown a failure. It sends no caller here, and bills meanwhile."""


class Stopped(Interruption):
    """SIGTERM or Ctrl-C, at a time when no job loop is listening for them."""


class Startup:
    """Takes a worker from its variables to a running service."""

    def __init__(self, config: Config, wrap: Wrap | None = None) -> None:
        self._began = time.monotonic()
        self.config, self.settings = config, config.settings
        self._wrap = wrap
        self._clock = StartupClock()
        self._deadline = ExitStack()
        configure_logging(self.settings.log_level, config.environ)
        if self.settings.log_format == "json":
            use_json_logs(config.environ)
        logger.info("podllm %s is starting.", version("podllm"))

    @contextmanager
    def loaded(self, host_checked: Callable[[], None] = lambda: None) -> Iterator[JobService]:
        """Load the engine, and yield its unstarted service. The deadline runs until `ready`."""
        # Libraries may turn our SIGTERM exception into another error. Report it as a stop.
        with _stop_signals(), self._deadline:
            self._deadline.enter_context(self._clock.deadline(self.settings.startup_timeout))
            with engine.open_engine(self.config, self._clock, host_checked) as loaded:
                self.engine = loaded
                self._deadline.enter_context(self._clock.phase("app"))
                try:
                    yield JobService(loaded, self.settings, self._wrap)
                finally:
                    if self._wrap:
                        limit_wait_for_threads(int(isinstance(sys.exception(), Exception)))

    def ready(self, service: JobService) -> None:
        self._deadline.close()
        total = time.monotonic() - self._began
        logger.info("Ready in %.1f s: %s", total, self._clock.summary())
        phases = {"total": total, **self._clock.seconds}
        service.startup_seconds = {name: round(seconds, 2) for name, seconds in phases.items()}

    @contextmanager
    def running(
        self, host_checked: Callable[[], None] = lambda: None
    ) -> Iterator[tuple[JobService, asyncio.Runner]]:
        """Load and start the service, and yield it with its event loop."""
        with (
            self.loaded(host_checked) as service,
            asyncio.Runner(loop_factory=new_event_loop) as loop,
        ):
            try:
                loop.run(service.start())
                yield service, loop
            finally:
                loop.run(service.stop())


def take_jobs(start: Startup, queue: RunPodQueue) -> None:
    """Work for RunPod's queue until asked to stop."""
    settings = start.settings
    if (settings.max_concurrency or 0) > MOST_JOBS:
        logger.warning(
            "MAX_CONCURRENCY is over %d, the most jobs that RunPod is known to accept in a "
            "heartbeat. If it refuses one, it may retry or fail all of this worker's jobs.",
            MOST_JOBS,
        )
    with suppress(Stopped), _stop_signals(), ExitStack() as cleanup:
        start.config.export()  # The checks have variables of their own.
        checks = FitnessChecks()
        cleanup.callback(checks.close)
        try:
            if settings.job_loop == "sdk":
                with start.loaded(checks.wait) as service:
                    work_under_sdk(service, settings, on_ready=lambda: start.ready(service))
            else:
                with start.running(checks.wait) as (service, loop):
                    start.ready(service)
                    run_to_end(loop.get_loop(), work(queue, service, settings))
        except StartupError as error:
            if _is_answered(error, settings):
                checks.wait()  # On an unfit host, the cause may be the host.
                told = StartupError(redact(error.message))
                uvloop.run(answer_with_error(queue, told, failing_handler(told, settings)))
            raise


def serve_locally(
    default_model: str | None = None,
    *,
    wrap: Wrap | None = None,
    on_ready: Callable[[str, str | None], None] = lambda url, key: None,
) -> None:
    """`podllm.serve`: the local endpoint, on port 8000 or else a free one. Main thread only.

    `on_ready` gets the URL and `PODLLM_API_KEY`. No job is answered until it returns.
    """
    config = Config(read_environment())
    if default_model and not config.text("model"):
        config = Config({**config.environ, "MODEL_NAME": default_model})
    key = config.settings.podllm_api_key
    serve_http(Startup(config, wrap), Address(or_free_port=True), lambda url: on_ready(url, key))


def serve_http(
    start: Startup, address: Address, on_ready: Callable[[str], None] = lambda _: None
) -> None:
    """Answer HTTP until asked to stop. No job is answered until `on_ready(url)` returns."""
    settings = start.settings

    async def answer(service: JobService) -> None:
        async with endpoint.sharing_metrics(service.metrics):
            queue = RunPodQueue.local(endpoint.queue_socket)
            await work(queue, service, settings, on_stop=endpoint.set_leaving)

    with suppress(Stopped), _stop_signals(), Endpoint(address, start.config) as endpoint:
        try:
            with start.running() as (service, loop):
                endpoint.set_ready()
                start.ready(service)
                on_ready(endpoint.url)
                run_to_end(loop.get_loop(), answer(service))
        except PodllmError as error:
            endpoint.set_failed(type(error)(redact(error.message)))
            if settings.load_balancer:
                _answer_with_error_for_a_while(error, settings)
            raise


def answer_once(start: Startup, job: Job) -> list[Any]:
    """Load the model for one job, and return its output."""

    async def collect(service: JobService) -> list[Any]:
        async with aclosing(service.reply(job).chunks) as chunks:
            return [chunk async for chunk in chunks]

    with start.running() as (service, loop):
        start.ready(service)
        return loop.run(collect(service))


def _is_answered(error: StartupError, settings: Settings) -> bool:
    """Whether jobs are answered with this error, since a restart would fail in the same way."""
    return settings.on_startup_error == "answer" and not isinstance(error, HostError)


def _answer_with_error_for_a_while(error: PodllmError, settings: Settings) -> None:
    if isinstance(error, StartupError) and (
        sys.stderr.isatty() or not _is_answered(error, settings)
    ):
        return
    logger.error(
        "Requests are answered with this error for %g s: %s", _UNHEALTHY_SECONDS, error.message
    )
    with suppress(Stopped), _stop_signals():
        time.sleep(_UNHEALTHY_SECONDS)


def _stop_signals() -> AbstractContextManager[None]:
    return interrupted_by(*STOP_SIGNALS, cause=Stopped)
