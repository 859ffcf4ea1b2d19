"""A serverless LLM worker: vLLM behind a RunPod endpoint."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

from podllm.errors import InvalidRequest, PodllmError, RateLimited, ServerError, StartupError

if TYPE_CHECKING:
    from podllm.client import Generator, Sample, generate
    from podllm.jobs.prompts import PromptView
    from podllm.jobs.texts import TextView
    from podllm.jobs.wrap import CallNext
    from podllm.jobs.wrap.view import JobView
    from podllm.start.boot import serve_locally as serve
    from podllm.start.entry import run

__all__ = [
    "CallNext",
    "Generator",
    "InvalidRequest",
    "JobView",
    "PodllmError",
    "PromptView",
    "RateLimited",
    "Sample",
    "ServerError",
    "StartupError",
    "TextView",
    "generate",
    "run",
    "serve",
]

# Imported on first use, so that a client never loads the worker and a worker never the client.
_HOMES = {"run": "start.entry:run", "serve": "start.boot:serve_locally"}
_HOMES |= {name: f"client:{name}" for name in ("Generator", "Sample", "generate")}
_HOMES |= {"JobView": "jobs.wrap.view:JobView", "CallNext": "jobs.wrap:CallNext"}
_HOMES |= {"PromptView": "jobs.prompts:PromptView", "TextView": "jobs.texts:TextView"}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'podllm' has no attribute {name!r}")
    return resolve_name(f"podllm.{_HOMES[name]}")
