"""Reads a poll's answer, so that one malformed job does not cost the others in its batch."""

import asyncio
import json
import logging
import re
from contextlib import suppress
from typing import Any

import msgspec

from podllm.jobs.service import Job
from podllm.system import strict_json
from podllm.system.retries import CallFailed

log = logging.getLogger(__name__)

_MANY_VALUES = 20_000
_DEEPEST = 200
"""Deeper than a handler accepts, so a job that was cut to this is still refused for its depth."""
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[\[\]{}]', re.DOTALL)


async def read_jobs(body: bytes) -> list[Job]:
    """Parse a poll's answer. Raises `CallFailed` when it has content but no job."""
    try:
        parsed = _parse(body) if len(body) < _MANY_VALUES else await asyncio.to_thread(_parse, body)
    except (ValueError, RecursionError):
        parsed = await asyncio.to_thread(_parse_leniently, body)
    entries = parsed if isinstance(parsed, list) else [parsed]
    jobs = [{**entry, "id": str(entry["id"])} for entry in entries if _has_id(entry)]
    if entries and not jobs:
        raise CallFailed("its answer holds no job")
    if len(jobs) < len(entries):
        log.warning("Skipped %d entries of a batch that have no job id.", len(entries) - len(jobs))
    return jobs


def _has_id(entry: Any) -> bool:
    """Whether the entry has an id that fits in a header, as its result must name it."""
    job_id = entry.get("id") if isinstance(entry, dict) else None
    return type(job_id) in (str, int) and job_id != "" and str(job_id).isprintable()


def _parse(body: bytes, **options: Any) -> Any:
    if strict_json.has_more_values(body, _MANY_VALUES):
        with suppress(msgspec.MsgspecError):
            if body.lstrip().startswith(b"["):
                entries = msgspec.json.decode(body, type=list[msgspec.Raw])
                return [_parse(bytes(entry), **options) for entry in entries]
            fields = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
            return {k: v if k == "input" else json.loads(bytes(v)) for k, v in fields.items()}
    return json.loads(body, **options)


def _parse_leniently(body: bytes) -> Any:
    """Accept what the platform passes on and Python's parser refuses: bytes that are not UTF-8,
    deep nesting, and integers of thousands of digits."""
    text = _cut_deep_values(body.decode(errors="replace"))
    try:
        return _parse(text.encode(), strict=False, parse_int=_integer)
    except (ValueError, RecursionError):
        raise CallFailed("its answer is not JSON") from None


def _integer(digits: str) -> int | float:
    try:
        return int(digits)
    except ValueError:
        return float(digits)


def _cut_deep_values(text: str) -> str:
    kept, resume_at, depth = [], 0, 0
    for token in _STRING_OR_BRACKET.finditer(text):
        if token[0] in "[{":
            depth += 1
            if depth == _DEEPEST:
                kept.append(text[resume_at : token.start()] + "null")
        elif token[0] in "]}":
            if depth == _DEEPEST:
                resume_at = token.end()
            depth -= 1
    return "".join([*kept, text[resume_at:]])
