"""Parses values as people type them. Each reader's `ValueError` says what is wanted."""

import json
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

_QUOTES = {('"', '"'), ("'", "'"), ("\u201c", "\u201d"), ("\u2018", "\u2019")}
_BOOLEANS = dict.fromkeys(("true", "1", "yes", "on"), True)
_BOOLEANS |= dict.fromkeys(("false", "0", "no", "off"), False)


def clean(text: str) -> str:
    """Drop surrounding spaces and one pair of surrounding quotes."""
    text = text.strip()
    if len(text) > 1 and (text[0], text[-1]) in _QUOTES and not _closes_early(text):
        return text[1:-1].strip()
    return text


def _closes_early(text: str) -> bool:
    """Whether the first quote ends before the last, as in `"Yes" or "No"`, unlike `"{"a": 1}"`."""
    quote = text[-1]
    return bool(re.match(rf".[^{quote}]*[^{quote}\s{{\[(=:+~\\]{quote}[\s,.;:/!?-]", text))


def means_unset(text: str) -> bool:
    return text.lower() in ("", "none", "null")


def as_text(value: object) -> str:
    """Write a Python or YAML value as it would be typed into a variable."""
    if isinstance(value, dict | list | tuple | bool):
        return json.dumps(value, default=str)
    return "" if value is None else str(value)


def read_path(text: str | Path) -> Path:
    """Expand `~` as a shell does. `Path.expanduser` would raise for a file named `~rows.csv`."""
    return Path(os.path.expanduser(text))


def read_boolean(text: str) -> bool:
    if text.lower() not in _BOOLEANS:
        raise ValueError("true or false (or 1/0, yes/no, on/off)")
    return _BOOLEANS[text.lower()]


def is_on(environ: Mapping[str, str], variable: str) -> bool:
    """Whether a library's switch is set to true, in any spelling."""
    return _BOOLEANS.get(clean(environ.get(variable, "")).lower(), False)


def read_choice(text: str, choices: Collection[Any]) -> Any:
    """The choice that `text` spells, in any case and with `-` or `_`."""
    for choice in choices:
        if text.lower().replace("-", "_") == str(choice).lower().replace("-", "_"):
            return choice
    raise ValueError(f"one of {', '.join(map(str, choices))}")


def read_json(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"valid JSON ({error.msg}, at character {error.pos + 1})") from None


def read_object(text: str) -> dict[str, Any]:
    value = read_json(text)
    if not isinstance(value, dict):
        raise ValueError('a JSON object, such as {"key": "value"}')
    return value


def read_list(text: str) -> list[str]:
    """Parse a JSON list, or items between commas."""
    if text.startswith("["):
        return [as_text(item) for item in read_json(text)]
    return [clean(item) for item in text.split(",") if item.strip()]


def read_origins(text: str) -> list[str]:
    """Parse origins into a browser's form: lower case, no default port, no trailing slash."""
    origins = [item.lower().rstrip("/") for item in read_list(text)]
    if not all(re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*\s]+", origin) for origin in origins):
        raise ValueError("origins such as https://app.example.com or http://localhost:5173, or *")
    return [re.sub(r"^(http:.*):80$|^(https:.*):443$", r"\1\2", origin) for origin in origins]


def json_or_text(text: str) -> Any:
    """Parse `text` as JSON, or return it as it is."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


_ADAPTER_FORMS = 'name=path pairs, or JSON such as [{"name": "sql", "path": "org/sql-adapter"}]'


def read_adapters(text: str) -> list[dict[str, Any]]:
    """Parse adapters into vLLM's JSON form, each with at least `name` and `path`."""
    if text.startswith(("[", "{")):
        value = read_json(text)
        items = value if isinstance(value, list) else [value]
    else:
        items = re.split(r"[,\s]+(?=[^,\s=]+\s*=)", text.strip(", "))
    adapters = [_adapter(json_or_text(item) if isinstance(item, str) else item) for item in items]
    if len({adapter["name"] for adapter in adapters}) < len(adapters):
        raise ValueError("a list of adapters with different names")
    return adapters


def _adapter(item: object) -> dict[str, Any]:
    if isinstance(item, str):
        name, _, path = item.partition("=")
        item = {"name": name.strip(), "path": path.strip()}
    if not isinstance(item, dict):
        raise ValueError(_ADAPTER_FORMS)
    if not all(item.get(key) and isinstance(item[key], str) for key in ("name", "path")):
        raise ValueError(_ADAPTER_FORMS)
    return item


def read_adapter_sources(text: str) -> tuple[str, ...]:
    """Parse folders, which begin with one of `/.~`, and hub owners, also written `owner/*`."""
    sources = []
    for item in read_list(text):
        if item.startswith(("/", ".", "~")):
            sources.append(item.removesuffix("*"))
        elif owner := re.fullmatch(r"(\w[\w.-]*)(/\*?)?", item, re.ASCII):
            sources.append(owner[1])
        else:
            raise ValueError(
                "a list of folders and hub owners, such as /runpod-volume/adapters,my-org "
                "(a single adapter belongs in LORA_MODULES)"
            )
    return tuple(sources)
