"""Salts each request's prefix cache, so that only jobs with the same salts share it."""

import hashlib
from contextvars import ContextVar
from typing import Any

from podllm.jobs.engine_protocol import wrap_salt

caller_salt: ContextVar[object] = ContextVar("caller_salt", default=None)
"""The job's own `cache_salt`. Some of vLLM's routes, such as those for audio, pass none on."""


def salted(prompt: Any) -> Any:
    """Return the engine's input with the job's salts, if it has any."""
    salts = wrap_salt.get(), caller_salt.get()
    if salts == (None, None):
        return prompt
    if "decoder_prompt" in prompt:
        return prompt | {"decoder_prompt": salted(prompt["decoder_prompt"])}
    # The pair is hashed, so that no salt of a caller's can pass for one that a wrap gave another.
    return prompt | {"cache_salt": hashlib.sha256(repr(salts).encode()).hexdigest()}
