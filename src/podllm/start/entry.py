"""`podllm.run`: what `python handler.py` does."""

import argparse
import json
import logging
import sys

from podllm.config import Config, read_environment
from podllm.endpoint import Address
from podllm.errors import PodllmError, StartupError
from podllm.jobs.service import Job
from podllm.jobs.wrap import Wrap
from podllm.start import boot
from podllm.system import strict_json
from podllm.system.logs import print_redacted, redact, redact_values
from podllm.worker import RunPodQueue

logger = logging.getLogger(__name__)


def run(wrap: Wrap | None = None) -> None:
    """Take RunPod's jobs if its queue is given, and otherwise serve HTTP on this machine.

    `wrap(job, call_next)` is an async generator around every job: it may change the job, refuse it
    by raising `InvalidRequest`, and change the chunks of `call_next(job)` that it yields.
    """
    flags, unknown = _parser().parse_known_args()
    try:
        start = boot.Startup(Config(read_environment()), wrap)
        if unknown:
            logger.warning("These arguments are not podllm's: %s", " ".join(unknown))
        if flags.test_input is not None:
            _print_result(boot.answer_once(start, flags.test_input))
        elif start.settings.load_balancer:
            boot.serve_http(start, Address.for_load_balancer(start.config.environ))
        elif queue := RunPodQueue.from_env(start.config.environ):
            boot.take_jobs(start, queue)
        else:
            boot.serve_http(start, Address(flags.host, flags.port, no_auth=flags.no_auth))
    except PodllmError as error:
        if flags.test_input is not None:
            _print_result(error.body())
        print(redact(error.message), file=sys.stderr)
        sys.exit(2 if isinstance(error, StartupError) else 1)
    except boot.Stopped:
        sys.exit(130)


def _print_result(value: object) -> None:
    print_redacted(strict_json.dumps(redact_values(value)).decode())


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description="Take RunPod's jobs if its queue is given; otherwise be `podllm serve`.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--test_input", type=_read_job, metavar="JSON", help="run this job, print its output, exit"
    )
    parser.add_argument("--host", default=Address.host)
    parser.add_argument("--port", type=int, default=Address.port)
    parser.add_argument("--no-auth", action="store_true", help="allow an open host with no key")
    return parser


def _read_job(text: str) -> Job:
    try:
        job = json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"is not JSON: {error}") from None
    whole = isinstance(job, dict) and "input" in job
    return {"id": "test_input", **(job if whole else {"input": job})}
