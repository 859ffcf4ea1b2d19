"""Writes a structural tag in guidance's Lark, if it is only fixed text and JSON.

Such are the named and required tool calls of the models that write their arguments as JSON.
"""

import json
import re
from typing import Any

from podllm.engine.structured.dialect import ReadDifferently

_JSON_DEFAULTS = {"style": "json", "any_order": False, "max_whitespace_cnt": None, "excludes": []}


def tag_as_lark(tag: Any, markers: dict[str, int]) -> str:
    """`markers` are written as their tokens, which is what a tool parser looks for."""
    marker = re.compile("|".join(map(re.escape, sorted(markers, key=len, reverse=True))) or "(?!)")
    rules: dict[str, str] = {}

    def rule(body: str) -> str:
        return rules.setdefault(body, f"r{len(rules)}")

    def text(value: str) -> str:
        parts = filter(None, re.split(f"({marker.pattern})", value))
        return " ".join(
            f"<[{markers[one]}]>" if one in markers else json.dumps(one, ensure_ascii=False)
            for one in parts
        )

    def write(node: Any) -> str:
        match node:
            case {"type": "const_string", "value": str(value)}:
                return text(value)
            case {"type": "sequence", "elements": [_, *_] as elements}:
                return " ".join(map(write, elements))
            case {"type": "tag", "begin": str(begin), "content": content, "end": str(end)}:
                return f"{text(begin)} {write(content)} {text(end)}"
            case {"type": "tags_with_separator", "tags": [_, *_] as tags, "separator": str(gap)}:
                one = rule(" | ".join(write({"type": "tag"} | dict(each)) for each in tags))
                calls = one if node.get("stop_after_first") else f"{one} ({text(gap)} {one})*"
                return calls if node.get("at_least_one") else f"({calls})?"
            case {"type": "json_schema", "json_schema": dict() | True as schema, **options}:
                source = json.dumps({} if schema is True else schema)
                if _JSON_DEFAULTS | options == _JSON_DEFAULTS and not marker.search(source):
                    return rule(f"%json {source}")
        raise ReadDifferently

    start = write(tag.get("format"))
    return "\n".join([f"start: {start}", *(f"{name}: {body}" for body, name in rules.items())])
