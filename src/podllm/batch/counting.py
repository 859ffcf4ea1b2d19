"""Counts a data set's prompt tokens for `--dry-run`, with no engine and no weights."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from podllm.batch.options import BatchOptions
from podllm.batch.preview import turns_of
from podllm.batch.reading.row import Row
from podllm.batch.reading.template import as_text
from podllm.errors import InvalidRequest, StartupError
from podllm.system.text import read_text

_MOST_ROWS_COUNTED = 10_000
_CHARACTERS_PER_TOKEN = 4


def describe_tokens(options: BatchOptions, rows: Iterable[Row], count: int) -> str:
    """Count the prompt tokens of `count` rows. Of many, only evenly spaced ones are tokenized."""
    tokenizer, reason = None, "the endpoint has the tokenizer"
    if not options.endpoint:
        try:
            tokenizer = _load_tokenizer(options)
        except (ImportError, OSError, ValueError, StartupError) as error:
            reason = f"the tokenizer cannot be loaded: {str(error).partition(chr(10))[0]}"
    step = -(-count // _MOST_ROWS_COUNTED)
    characters = counted_characters = tokens = 0
    for row in rows:
        if not row.problem:
            prompt, values = _prompt(options, row)
            characters += (size := len(as_text(prompt)))
            if tokenizer is not None and (row.position % step == 0 or not tokens):
                counted_characters += size
                tokens += _count(tokenizer, prompt, values, row)
    if not counted_characters:
        estimate = f"about {round(characters / _CHARACTERS_PER_TOKEN):,} prompt tokens"
        return f"{estimate}, at {_CHARACTERS_PER_TOKEN} characters a token, since {reason}"
    if step == 1:
        return f"{tokens:,} prompt tokens"
    estimate = f"about {round(tokens * characters / counted_characters):,} prompt tokens"
    return f"{estimate}, from one row in {step:,}"


def _prompt(options: BatchOptions, row: Row) -> tuple[Any, dict[str, Any]]:
    """Return what is sent, and the values for its chat template."""
    if row.is_request:
        job = row.fields["body"]
        prompt = job.get("messages") or job.get("prompt") or job.get("input")
    else:
        job = options.defaults.fields | row.fields
        prompt = turns_of(options, row) or row.input
    values = job.get("chat_template_kwargs")
    return prompt, {"tools": job.get("tools"), **(values if isinstance(values, dict) else {})}


def _count(tokenizer: Any, prompt: Any, values: dict[str, Any], row: Row) -> int:
    if not (isinstance(prompt, list) and prompt and isinstance(prompt[0], int | dict)):
        return len(tokenizer.encode(as_text(prompt)))
    if isinstance(prompt[0], int):
        return len(prompt)
    if row.is_question and not tokenizer.chat_template:
        return len(tokenizer.encode(row.input))
    turns = [{**turn, "content": _text_of(turn.get("content"))} for turn in prompt]
    try:
        text = tokenizer.apply_chat_template(
            turns, tokenize=False, add_generation_prompt=True, **values
        )
    except Exception as error:  # A template is a program, and raises what it likes.
        raise InvalidRequest(f"{row.place}: the chat template cannot be applied: {error}") from None
    return len(tokenizer.encode(text, add_special_tokens=False))


def _text_of(content: Any) -> str:
    if not isinstance(content, list):
        return as_text(content)
    return "\n".join(as_text(part.get("text")) for part in content if isinstance(part, dict))


def _load_tokenizer(options: BatchOptions) -> Any:
    from podllm.models.locate import CacheDirs, keep_found, locate_all
    from podllm.models.refs import Role, list_model_refs

    given = options.config
    findings = given.findings
    given.export()
    caches = CacheDirs.of(given.settings, given.text("download_dir"))
    refs = [ref for ref in list_model_refs(given) if ref.role in (Role.MODEL, Role.TOKENIZER)]
    found = keep_found(locate_all(refs[-1:], caches), findings)
    findings.raise_errors()

    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(found[0].path, trust_remote_code=False)
    if template := given.text("chat_template"):
        tokenizer.chat_template = (
            read_text(Path(template)) if os.path.isfile(template) else template
        )
    return tokenizer
