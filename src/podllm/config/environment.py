"""The variables that a command sees."""

import io
import os
import re
from collections.abc import Iterator
from pathlib import Path

from dotenv.main import resolve_variables
from dotenv.parser import parse_stream

from podllm.errors import StartupError
from podllm.fields.values import clean
from podllm.system.text import UnreadableFile, read_text

_NAME = re.compile(r"[A-Za-z_][\w.-]*")
# Docker's --env-file takes NAME="{"a": 1}" as it stands, where a shell would want escapes.
_INNER_QUOTES = re.compile(r"""(?:export\s+)?(\w+)\s*=\s*((["']).*\3)(?:\s+#.*)?""")


def read_environment() -> dict[str, str]:
    """The working folder's `.env`, under the real environment."""
    path = Path(".env")
    if not path.is_file():
        return dict(os.environ)
    try:
        text = read_text(path)
    except UnreadableFile as error:
        raise StartupError(error.message) from None
    except OSError as error:
        raise StartupError(f"{path.resolve()} cannot be read: {error.strerror}.") from None
    saved = resolve_variables(_assignments(text), override=False)
    return {**{name: value or "" for name, value in saved.items()}, **os.environ}


def _assignments(text: str) -> Iterator[tuple[str, str]]:
    for binding in parse_stream(io.StringIO(text)):
        line = binding.original.string
        if binding.error and (match := _INNER_QUOTES.fullmatch(line.strip())):
            yield match[1], clean(match[2])
        elif binding.error or (binding.key and not _NAME.fullmatch(binding.key)):
            # The line itself may hold a secret, so only its number is shown.
            number = binding.original.line + line[: -len(line.lstrip())].count("\n")
            raise StartupError(f"Line {number} of .env must be NAME=value, with closed quotes.")
        elif binding.key and binding.value is not None:
            yield binding.key, binding.value
