"""The forms of `LORA_MODULES`."""

import re
from typing import Any

from podllm.config.values import read_json, read_scalar

_WANTED = 'name=path pairs, or JSON such as [{"name": "sql", "path": "org/sql-adapter"}]'


def read_adapters(text: str) -> list[dict[str, Any]]:
    """Each adapter as vLLM's JSON form, with at least `name` and `path`."""
    if text.startswith(("[", "{")):
        value = read_json(text)
        items = value if isinstance(value, list) else [value]
    else:
        items = re.split(r"[,\s]+(?=[^,\s=]+\s*=)", text.strip(", "))
    adapters = [_adapter(read_scalar(item) if isinstance(item, str) else item) for item in items]
    if len({adapter["name"] for adapter in adapters}) < len(adapters):
        raise ValueError("a list of adapters with different names")
    return adapters


def _adapter(item: object) -> dict[str, Any]:
    if isinstance(item, str):
        name, _, path = item.partition("=")
        item = {"name": name.strip(), "path": path.strip()}
    if not isinstance(item, dict):
        raise ValueError(_WANTED)
    if not all(item.get(key) and isinstance(item[key], str) for key in ("name", "path")):
        raise ValueError(_WANTED)
    return item
