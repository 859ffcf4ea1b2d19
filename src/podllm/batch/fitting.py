"""Fits rows to the model that answers them, which only its endpoint knows."""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from podllm.batch.job_defaults import JobDefaults
from podllm.client import Connection
from podllm.errors import InvalidRequest, PodllmError, ServerError

_PROBE = {"prompt": "Hi", "apply_chat_template": True, "max_tokens": 1, "use_openai_format": False}


@dataclass
class _Known:
    has_chat_template: bool | None = None
    asking: asyncio.Lock = field(default_factory=asyncio.Lock)
    unserved_models: set[str] = field(default_factory=set)


_known: WeakKeyDictionary[Connection, _Known] = WeakKeyDictionary()


async def ask_in_chat(connection: Connection, questions: Iterable[dict[str, Any]]) -> None:
    """Make these jobs' texts user turns, unless they say otherwise or the model has no template."""
    if not (jobs := [job for job in questions if "apply_chat_template" not in job]):
        return
    known = _known.setdefault(connection, _Known())
    async with known.asking:
        if known.has_chat_template is None:
            output = await connection.run(_PROBE)
            has_none = isinstance(output, PodllmError) and "chat template" in output.message
            if isinstance(output, ServerError) and not has_none:
                raise output
            known.has_chat_template = not has_none
    for job in jobs:
        job["apply_chat_template"] = known.has_chat_template


async def run_request(connection: Connection, job: dict[str, Any], defaults: JobDefaults) -> Any:
    """Run a provider's batch line. `--model` answers if the line names no model that is served."""
    unserved = _known.setdefault(connection, _Known()).unserved_models
    if (name := str(job["body"].get("model"))) not in unserved:
        output = await connection.run(job)
        refusal = (output.code, output.param) if isinstance(output, InvalidRequest) else None
        if not defaults.names_model or refusal != (404, "model"):
            return output
        unserved.add(name)
    body = job["body"] | {"model": defaults.fields.get("model")}
    return await connection.run(job | {"body": body})
