"""What a run says before it starts: one example, and the options in force."""

import json
import os
import re
from collections.abc import Iterator
from typing import Any

from podllm.batch.identity import deciding_settings
from podllm.batch.options import BatchOptions
from podllm.batch.reading.lookup import locate
from podllm.batch.reading.row import Row
from podllm.batch.reading.template import as_text
from podllm.config.aliases import main_name
from podllm.system.logs import HIDDEN

_SECRETS = ("api_key", "hf_token", "cache_salt")
_LONGEST_EXAMPLE, _LONGEST_VALUE = 600, 100


def describe_example(options: BatchOptions, row: Row) -> Iterator[str]:
    if row.is_request:
        job = options.defaults.request_job(row.fields)
        yield f"Example ({row.place}), sent to {job['route']}:"
        yield f"  {_shown(job['body'], _LONGEST_EXAMPLE)}"
        if options.model and job["body"].get("model") not in (None, options.model):
            yield f"  Lines that name a model which is not served are answered by {options.model}."
        return
    turns = turns_of(options, row)
    if options.embed:
        how = "embedded"
    elif "audio" in row.fields:
        how = "transcribed"
    elif turns and row.is_question:
        how = "sent as a user's turn, if the model has a chat template"
    elif turns:
        how = "sent through the model's chat template"
    else:
        how = "sent as plain text to be continued (--apply-chat-template makes it a user turn)"
    yield f"Example ({row.place}), {how}:"
    for turn in turns or [{"role": "audio" if row.described else "text", "content": row.input}]:
        yield f"  {turn.get('role')}: {_shown(turn.get('content'), _LONGEST_EXAMPLE)}"
    if row.follow_ups:
        yield "  Each user turn is answered before the next is sent."
    if own := {k: v for k, v in row.fields.items() if k not in ("prompt", "messages", "audio")}:
        yield f"  Its own options: {_shown(own, _LONGEST_EXAMPLE)}"
    named = [*options.reader.template_columns, options.reader.column]
    names = row.metadata if isinstance(row.metadata, dict) else ["metadata"]
    used = [found[0] for field in named if field and (found := locate(names, field))]
    if unsent := [name for name in names if name not in used]:
        yield f"  Not sent, only kept as metadata: {_shown(unsent, _LONGEST_EXAMPLE)}"


def turns_of(options: BatchOptions, row: Row) -> list[dict[str, Any]] | None:
    """Return the row as a conversation, or None where it is not sent as one."""
    if "messages" in row.fields:
        return list(row.input)
    as_turn = (options.defaults.fields | row.fields).get("apply_chat_template")
    if "prompt" in row.fields and (row.is_question if as_turn is None else as_turn):
        return [{"role": "user", "content": row.input}]
    return None


def describe_options(options: BatchOptions) -> Iterator[str]:
    in_force = dict(options.given)
    if not options.endpoint:
        for name, setting in deciding_settings(options.config).items():
            if name not in map(main_name, options.given):
                in_force[name] = (setting.text, setting.source)
    yield "Options in force, beside the defaults of the model and its engine:"
    for name, (value, source) in sorted(in_force.items()):
        if source in options.environ:
            source = f"the variable {source}" if source in os.environ else f"{source} in .env"
        shown = HIDDEN if name in _SECRETS else _shown(value, _LONGEST_VALUE)
        if re.fullmatch(r'"[^\s"]+"', shown):
            shown = shown[1:-1]
        yield f"  {name} = {shown}, from {source}"


def _shown(value: Any, longest: int) -> str:
    """Render a value on one line, with no control characters, cutting out a long middle."""
    text = json.dumps(value, ensure_ascii=False) if isinstance(value, str) else as_text(value)
    half = longest // 2
    return text if len(text) <= longest else f"{text[:half]} [...] {text[-half:]}"
