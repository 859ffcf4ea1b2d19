"""Merges a stream's events after tools and reasoning have been parsed out of it."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby

_FIELDS = "content|text|reasoning|reasoning_content|thinking|arguments|partial_json"
_TEXT = re.compile(rf'("(?:{_FIELDS})": ?")([^"\\]*(?:\\.[^"\\]*)*)')
# Logprobs and token ids, whose entries would be lost even if two events had equal ones.
_ENTRIES = re.compile(r'(?<!"choices":)(?<!"tool_calls":)\[[^]]')


def merged(events: Iterable[str]) -> Iterator[str]:
    """Neighbours that differ only in their texts become one event, with the texts joined."""
    # Of a split event, every third piece is a text, still escaped.
    for frame, group in groupby(map(_TEXT.split, events), key=_frame):
        first, *others = run = list(group)
        if others and len(first) > 1 and not _ENTRIES.search(frame):
            first[2::3] = map("".join, zip(*(pieces[2::3] for pieces in run), strict=True))
            run = [first]
        yield from map("".join, run)


def _frame(pieces: list[str]) -> str:
    return "".join(piece for at, piece in enumerate(pieces) if at % 3 != 2)
