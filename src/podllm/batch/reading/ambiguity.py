"""Stops a batch whose rows have two meanings, and names the flags for each."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from podllm.batch.reading.columns import QUESTION_COLUMNS, find_column, folded
from podllm.batch.reading.template import as_text
from podllm.errors import InvalidRequest

_PROMPT_PART = re.compile(
    r"(\w+_)?(context|passage|paragraph|document|choice|option|ending|candidate)s?(_?[a-j\d])?"
    r"|(input|instruction|question|query|prompt|text|title|body|content|article|story|table)s?"
    r"|input_text|history|hint|premise|hypothesis|evidence|tools|functions|word|schema|suffix"
    r"|[a-d]|(op|ans|answer|distractor)_?[a-d\d]|mc\d_targets|target_scores"
)
_NO_PROMPT_PART = re.compile(
    r"answer|output|response|solution|target|reference|completion|explanation|rationale|reasoning"
    r"|chosen|rejected|gold|expected|truth|caption|label|score|meta|system|generat|predict"
    r"|(^|_)(id|category|topic|type|tag|keyword|date|time|at|by|author|reviewer|domain|license|test)s?$"
)
_PROSE = re.compile(r"\S\s+\S+\s+\S|[^\0-\x7f]{8}")
_LONG_PROSE = re.compile(r"\S(\s+\S+){7}|[^\0-\x7f]{16}")
_LABEL_OR_PROSE = re.compile(r"(^|_)(source|subject|note|name)s?$")
_ASKING = (*QUESTION_COLUMNS, "prompt", "image", "video")
_EVERYDAY_NAMES = frozenset(
    {"model", "temperature", "n", "stop", "seed", "logprobs", "top_k", "best_of", "bad_words"}
)
"""Options whose names data has too."""
_JOB_COLUMNS = frozenset({"id", "metadata", "prompt", "messages", "system", "system_prompt"})


class AmbiguousRow(InvalidRequest):
    pass


def prompt_parts(others: Mapping[str, Any], prompt: str, column: str) -> list[str]:
    """List the columns that may belong to a prompt, which was found in `column`.

    Some may by their name. Others may by what they hold, beside a prompt that asks for something.
    """
    parts = []
    for name, cell in others.items():
        named, prose = _judge_name(name)
        if isinstance(cell, bool | bytes) or not (named or (prose and column in _ASKING)):
            continue
        text = as_text(cell).strip()
        is_repeated = text in prompt and (len(text) > 3 or folded(name) == "prompt")
        if is_repeated or text in ("", "[]", "{}"):
            continue
        if folded(name) == "text" and prompt and all(one in text for one in prompt.split("\n\n")):
            continue  # It is the whole example, with its answer.
        is_prose = prose and isinstance(cell, str) and prose.search(text)
        if named or is_prose or (isinstance(cell, list | dict) and column != "prompt"):
            parts.append(name)
    return parts


def half_a_prompt(
    record: Mapping[str, Any], sent: list[str], parts: list[str], media: list[str], flags: str
) -> AmbiguousRow:
    """`sent` are the columns that the prompt has so far. `flags` keep the way it is sent."""
    # A column that is empty in this row may be filled in the next.
    empty = [name for name, cell in record.items() if as_text(cell) in ("", "[]")]
    whole = [name for name in record if name in (*sent, *parts, *filter(_is_named, empty))]
    system = find_column(record, "system_prompt") or find_column(record, "system")
    flags += f' --system "{{{system}}}"' if system and flags else ""
    only = f'--column "{sent[0]}"' if len(sent) == 1 else _template(sent)
    return AmbiguousRow(
        f"{', '.join(parts)} may belong to the prompt in {', '.join(sent)}. To send it all, use "
        f"{_template([*media, *whole])}{flags}. To send only {', '.join(sent)}, use {only}{flags}."
    )


def half_a_conversation(column: str, parts: list[str], *, are_texts: bool) -> AmbiguousRow:
    """A template is no help here, since it would send the turns as JSON."""
    how = f'add --system "{{{parts[0]}}}"' if are_texts and len(parts) == 1 else "put it in a turn"
    return AmbiguousRow(
        f"{', '.join(parts)} may belong to the conversation in {column}. To send it, {how}. "
        f'To send only {column}, use --column "{column}".'
    )


def refuse_data_as_options(record: Mapping[str, Any], options: Mapping[str, Any]) -> None:
    """Stop where a row that is more than a job has options that could as well be its data."""
    doubtful = [name for name in options if name in _EVERYDAY_NAMES and options[name] is not None]
    if doubtful and not _is_job(record, options):
        raise AmbiguousRow(
            f"{', '.join(doubtful)} may set the row's options, or be only data. Add --row-options "
            "to apply them. To keep them as data, add --no-row-options or --column."
        )


def refuse_data_as_system(record: Mapping[str, Any], options: Mapping[str, Any], text: str) -> None:
    """Stop where a `system` beside the prompt's column `text` could as well name a machine."""
    if (
        (system := find_column(record, "system"))
        and record[system]
        and not _is_job(record, options)
    ):
        raise AmbiguousRow(
            f'{system} may be the system prompt, or only data. Add --system "{{{system}}}" '
            f'to send it. To keep it as data, add --no-row-options or --column "{text}".'
        )


def _is_job(record: Mapping[str, Any], options: Mapping[str, Any]) -> bool:
    return all(name in _JOB_COLUMNS or name in options for name in map(folded, record))


def _template(names: list[str]) -> str:
    return '--template "' + " ".join(f"{{{name}}}" for name in dict.fromkeys(names)) + '"'


def _is_named(name: str) -> bool:
    return _judge_name(name)[0]


@lru_cache(1024)
def _judge_name(name: str) -> tuple[bool, re.Pattern[str] | None]:
    """Whether a column's name makes it part of a prompt, and what text in it would."""
    prose = _LONG_PROSE if _LABEL_OR_PROSE.search(name := folded(name)) else _PROSE
    return bool(_PROMPT_PART.fullmatch(name)), None if _NO_PROMPT_PART.search(name) else prose
