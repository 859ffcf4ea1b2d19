"""Splits a command line whose flags are not known in advance."""

import re
from collections.abc import Iterable


def split_flags(
    words: Iterable[str], *, like_vllm: bool = False
) -> tuple[list[str], list[tuple[str, list[str]]]]:
    """Return the positional words, and each flag with its values.

    A flag takes at most one value, and `--no-x` takes none. With `like_vllm`, it takes every word
    up to the next flag, and may have a single dash.
    """
    positionals: list[str] = []
    flags: list[tuple[str, list[str]]] = []
    for word in words:
        if re.match(r"--?[A-Za-z]" if like_vllm else "--", word):
            flag, *values = word.split("=", 1)
            flags.append((flag, values))
        elif flags and (like_vllm or not (values or flag.startswith("--no-"))):
            values.append(word)
        else:
            positionals.append(word)
    return positionals, flags
