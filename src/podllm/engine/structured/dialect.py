"""Rewrites a caller's regular expressions, so that every back end reads them alike."""

import re

import llguidance

_SET_OPERATOR = re.compile(r"\[[^]]*(&&|--|~~)")
_TOKEN = re.compile(r"\\.|\[(?:\\.|[^]\\])*\]|\(\?<?[=!]|.", re.DOTALL)
_STARTS, _ENDS = {"^", r"\A"}, {"$", r"\Z", r"\z"}
_ASSERTIONS = {*_STARTS, *_ENDS, r"\b", r"\B"}
_ANYTHING = r"[\s\S]*"


class ReadDifferently(Exception):
    """No rewrite is known to keep the meaning."""


def regex_as_lark(regex: str) -> str:
    """Have guidance read it as xgrammar does: `\\w` is ASCII, and `.` takes a newline."""
    if _SET_OPERATOR.search(regex):  # In a character class, xgrammar takes these literally.
        raise ReadDifferently
    return f"start: /(?s){llguidance.regex_to_lark(regex, 'dws')}/"


def whole_string_pattern(pattern: str) -> str:
    """Turn a schema's `pattern`, which is a search, into one that spans the string.

    Lookarounds and word boundaries are left to validation, since no back end has them.
    """
    branches: list[list[str]] = [[]]
    in_lookaround: list[bool] = []  # For each open group.
    for token in _TOKEN.findall(pattern):
        if token.startswith("("):
            in_lookaround.append(token != "(")
        if token == "|" and not in_lookaround:
            branches.append([])
        elif not any(in_lookaround):
            branches[-1].append(token)
        if token == ")":
            del in_lookaround[-1:]
    return f"^(?:{'|'.join(map(_padded, branches))})$"


def _padded(tokens: list[str]) -> str:
    before, after = (_ANYTHING if ends.isdisjoint(tokens) else "" for ends in (_STARTS, _ENDS))
    return before + "".join(token for token in tokens if token not in _ASSERTIONS) + after
