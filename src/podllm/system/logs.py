"""Logging, and keeping secrets out of everything that is printed."""

import contextlib
import json
import logging
import os
import re
import shlex
import sys
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from podllm.system.text import read_text

HIDDEN = "[hidden]"
JSON_LOGS = "_PODLLM_JSON_LOGS"
"""The variable that tells a child process to log as its parent does."""

current_request_id: ContextVar[str | None] = ContextVar("current_request_id", default=None)

_SECRET_NAME = re.compile(
    r"(?<!bos[_-])(?<!eos[_-])(?<!pad[_-])(?<!unk[_-])token$"
    r"|(?:^|[_.-]|api|access)key$|[_-]pass$|passw(?:or)?d$|credentials?$|authorization$|signature$"
    r"|secret(?!.*[_-](?:file|path|dir)$)",
    re.IGNORECASE,
)
# A CACHE_KEY or a SORT_KEY is often a short word or number, which other text has too.
_ANY_KEY = re.compile(r"^(?!.*(?:api|access|auth|secret|private|pass)).*key$", re.IGNORECASE)
# `name=value`, `name: value` and `"name": "value"`, as in URLs, YAML and JSON.
_NAMED_VALUE = re.compile(
    r"""(?<![\w.-])([\w.-]++)\\?["']?[ \t]*[=:](?=[\s\[-]*\\?("[^"]*"|'[^']*'|[^\s"'&,}\]]+))"""
)
_URL_PASSWORD = re.compile(r"://[^/\s:@]*:([^/\s]+)@")
_KNOWN_SHAPES = r"\b(?:hf|rpa)_[A-Za-z0-9]{30,}"
_NOT_SECRETS = {"true", "false", "none", "null"}
_SHORTEST, _UNMISTAKABLE = 4, 8

_secrets: set[str] = set()


def configure_logging(level: str, environ: Mapping[str, str]) -> None:
    """Log to stderr at this level. Call it before vLLM is imported."""
    hide_secrets(environ)
    for name, value in ("VLLM_LOGGING_LEVEL", level), ("VLLM_LOGGING_STREAM", "ext://sys.stderr"):
        os.environ.setdefault(name, environ.get(name) or value)
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(levelname)s %(asctime)s %(message)s"))
    logger = logging.getLogger("podllm")
    if JSON_LOGS not in os.environ:
        logger.handlers = [handler]
    logger.propagate = False  # vLLM's app resets the root logger.
    logger.setLevel(level)


def log_fields(logger: logging.Logger, **fields: object) -> None:
    """Log `name=value` pairs at INFO. In a JSON log each is also a key."""
    text = " ".join(f"{name}={_shown(value)}" for name, value in fields.items())
    logger.info("%s", text, extra={"podllm_fields": fields})


def _shown(value: object) -> str:
    if value is None:
        return "-"
    return repr(value) if re.search(r"[\s='\"]", str(value)) else str(value)


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def hide_secrets(environ: Mapping[str, str] = os.environ) -> None:
    """Redact this process's stdout and stderr, and so every library's logs and tracebacks.

    Forked children inherit this. It is also a vLLM plugin, which reaches the spawned ones.
    """
    _secrets.update(_find_secrets(environ))
    _pattern.cache_clear()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, TypeError):
            _redact_writes(stream)


def redact(text: str) -> str:
    return _pattern().sub(HIDDEN, text)


def redact_values(value: Any) -> Any:
    """Redact each text of a JSON value. In JSON text, a secret could match a number or a key."""
    if isinstance(value, dict):
        return {key: redact_values(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact_values(item) for item in value]
    return redact(value) if isinstance(value, str) else value


def print_redacted(text: str) -> None:
    """Print a text that is redacted already, past the hooks that redact and that log JSON."""
    type(sys.stdout).write(sys.stdout, text + "\n")


def _redact_writes(stream: Any) -> None:
    """Patch the stream in place, because loggers that exist already hold on to it."""
    if "write" not in vars(stream):
        write = stream.write
        stream.write = lambda text: write(redact(text))


@cache
def _pattern() -> re.Pattern[str]:
    spellings = {
        spelling
        for secret in _secrets.union(_find_secrets(os.environ))
        for spelling in (secret, repr(secret)[1:-1], json.dumps(secret)[1:-1], unquote(secret))
    }
    # A short secret is hidden only as a whole word, or it would eat parts of other words.
    choices = [
        re.escape(text) if len(text) >= _UNMISTAKABLE else rf"(?<!\w){re.escape(text)}(?!\w)"
        for text in sorted(spellings, key=len, reverse=True)
    ]
    return re.compile("|".join([*choices, _KNOWN_SHAPES]))


def _find_secrets(environ: Mapping[str, str]) -> set[str]:
    named = [*environ.items(), *_flags(environ.get("VLLM_EXTRA_ARGS", ""))]
    # A chat template is code, whose `key = ...` is no secret.
    texts = [value for name, value in named if not name.lower().endswith("template")]
    named += [pair for text in texts for pair in _NAMED_VALUE.findall(text)]
    for name, path in list(named):
        if name.upper().replace("-", "_") == "VLLM_CONFIG_FILE":
            with contextlib.suppress(OSError, ValueError):  # The configuration reports it.
                texts.append(read_text(Path(os.path.expanduser(_bare(path)))))
                named += _NAMED_VALUE.findall(texts[-1])
    found = [password for text in texts for password in _URL_PASSWORD.findall(text)]
    found += [_bare(value) for name, value in named if _is_secret(name, _bare(value))]
    found += [value.removeprefix("Bearer ") for value in found]
    return {text for text in found if len(text) >= _SHORTEST and text.lower() not in _NOT_SECRETS}


def _is_secret(name: str, value: str) -> bool:
    return is_secret_name(name) and (len(value) >= _UNMISTAKABLE or not _ANY_KEY.search(name))


def _flags(arguments: str) -> Iterator[tuple[str, str]]:
    """Each value on a command line, with the flag that it follows."""
    words = arguments.strip().strip("\"'").split()  # All that is left when a quote is unclosed.
    with contextlib.suppress(ValueError):
        words += ["--", *shlex.split(arguments)]
    flag = ""
    for word in words:
        if word.startswith("--"):
            flag, _, word = word.partition("=")
        yield flag, word


def _bare(value: str) -> str:
    return value.strip().strip("\"'\\")
