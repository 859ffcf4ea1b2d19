"""Stops a batch whose rows have two meanings, and names the flags for each."""

import re
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any

from podllm.batch.reading.columns import folded
from podllm.batch.reading.template import as_text
from podllm.errors import InvalidRequest

_PROMPT_PART = re.compile(
    r"(\w+_)?(context|passage|paragraph|document|choice|option|ending|candidate)s?(_?[a-j\d])?"
    r"|(input|instruction|question|query|prompt|text|title|body|content|article|story|table)s?"
    r"|input_text|history|hint|premise|hypothesis|evidence|tools|functions|[a-d]|(op|ans)_?[a-d\d]"
)
_NO_PROMPT_PART = re.compile(
    r"answer|output|response|solution|target|reference|completion|explanation|rationale|reasoning"
    r"|chosen|rejected|gold|expected|truth|caption|label|score|meta|system"
    r"|(^|_)(id|category|topic|subject|type|source|tag|date|time|author|domain|note|license)s?$"
)
_PROSE = re.compile(r"\S\s+\S+\s+\S|[^\0-\x7f]{8}")
_EVERYDAY_NAMES = frozenset(
    {"model", "temperature", "n", "stop", "seed", "logprobs", "top_k", "best_of", "bad_words"}
)
"""Options whose names data has too."""
_JOB_COLUMNS = frozenset({"id", "metadata", "prompt", "messages", "system", "system_prompt"})


class AmbiguousRow(InvalidRequest):
    pass


def prompt_parts(others: Mapping[str, Any], prompt: str, *, is_question: bool) -> list[str]:
    """List the columns that may belong to the prompt. For a question, any prose may."""
    parts = []
    for name, cell in others.items():
        named, unknown = _judge_name(name)
        if isinstance(cell, bool | bytes) or not (named or (unknown and is_question)):
            continue
        text = as_text(cell).strip()
        if text in ("", "[]", "{}") or (len(text) > 3 and text in prompt):
            continue
        if folded(name) == "text" and prompt and all(one in text for one in prompt.split("\n\n")):
            continue  # It is the whole example, with its answer.
        if named or isinstance(cell, list | dict) or _PROSE.search(text):
            parts.append(name)
    return parts


def half_a_prompt(sent: list[str], parts: list[str], order: Collection[str]) -> AmbiguousRow:
    """`sent` are the columns that the prompt has so far, and `order` is all of the row's."""
    whole = " ".join(f"{{{name}}}" for name in order if name in sent or name in parts)
    alone = " ".join(f"{{{name}}}" for name in sent)
    only = f'--column "{sent[0]}"' if len(sent) == 1 else f'--template "{alone}"'
    return AmbiguousRow(
        f"{', '.join(parts)} may belong to the prompt in {', '.join(sent)}. To send it all, use "
        f'--template "{whole}". To send only {", ".join(sent)}, use {only}. '
        "With either, --apply-chat-template makes a text a user's turn."
    )


def refuse_data_as_options(record: Mapping[str, Any], options: Mapping[str, Any]) -> None:
    """Stop where a row that is more than a job has options that could as well be its data."""
    doubtful = [name for name in options if name in _EVERYDAY_NAMES and options[name] is not None]
    if doubtful and not is_job(record, options):
        raise AmbiguousRow(
            f"{', '.join(doubtful)} may set the row's options, or be only data. Add --row-options "
            "to apply them. To keep them as data, add --no-row-options or --column."
        )


def is_job(record: Mapping[str, Any], options: Mapping[str, Any]) -> bool:
    return all(name in _JOB_COLUMNS or name in options for name in map(folded, record))


@lru_cache(1024)
def _judge_name(name: str) -> tuple[bool, bool]:
    """Whether a column's name says that it is part of a prompt, and whether it leaves that open."""
    return bool(_PROMPT_PART.fullmatch(folded(name))), not _NO_PROMPT_PART.search(folded(name))
