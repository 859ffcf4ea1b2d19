"""One sequence's place in a constraint, under each kind of back end."""

from typing import Any, Protocol

import numpy as np
import torch

from podllm.jobs.structured import dead_end

_MOST_BLANK_TOKENS = 8


class Stuck(Exception):
    """The sequence cannot go on. The text is for its caller."""


class Matcher(Protocol):
    def mask(self) -> bytes:
        """A bit for each token, set where it may come next."""

    def advance(self, rolled_back: int, token: int) -> None:
        """Take back so many tokens, then add one that the mask there allowed."""


class GuidanceMatcher:
    """vLLM's own knows one stop token, and passes guidance's failure off as a finished answer."""

    def __init__(self, matcher: Any, tokenizer: Any, stop_tokens: list[int]) -> None:
        self._matcher = matcher
        self._eos = tokenizer.eos_token
        self._stops = [token for token in stop_tokens if token < tokenizer.vocab_size]

    def mask(self) -> bytes:
        mask = bytearray(self._matcher.compute_bitmask())
        if error := self._matcher.get_error():
            if error.startswith("NoExtension"):
                raise Stuck(dead_end().message)
            raise Stuck(f"structured_outputs is too costly to follow: {error.splitlines()[0]}")
        may_stop = allows(mask, self._eos)
        for token in self._stops:
            bit = 1 << token % 8
            mask[token // 8] = mask[token // 8] | bit if may_stop else mask[token // 8] & ~bit
        return bytes(mask)

    def advance(self, rolled_back: int, token: int) -> None:
        if rolled_back:
            self._matcher.rollback(rolled_back)
        self._matcher.consume_token(token)


class VllmMatcher:
    """For the back ends that are used through vLLM's `StructuredOutputGrammar`."""

    def __init__(self, grammar: Any, vocabulary: int) -> None:
        self._grammar = grammar
        self._row = np.zeros((1, mask_words(vocabulary)), np.int32)
        self._tensor = torch.from_numpy(self._row)

    def mask(self) -> bytes:
        self._grammar.fill_bitmask(self._tensor, 0)
        return self._row.tobytes()

    def advance(self, rolled_back: int, token: int) -> None:
        if rolled_back:
            self._grammar.rollback(rolled_back)
        if not self._grammar.accept_tokens("", [token]):
            raise Stuck(dead_end().message)


class BoundedBlanks:
    """Ends a run of white space, which JSON allows without end and a weak model never leaves."""

    def __init__(self, matcher: Matcher, blanks: bytes) -> None:
        self._matcher, self._blanks = matcher, blanks
        self._runs = [0]
        """After each token, the count of blank ones in a row."""

    def mask(self) -> bytes:
        mask = self._matcher.mask()
        if self._runs[-1] < _MOST_BLANK_TOKENS:
            return mask
        if not (rest := int.from_bytes(mask, "little") & ~int.from_bytes(self._blanks, "little")):
            raise Stuck(dead_end().message)
        return rest.to_bytes(len(mask), "little")

    def advance(self, rolled_back: int, token: int) -> None:
        self._matcher.advance(rolled_back, token)
        del self._runs[len(self._runs) - rolled_back :]
        self._runs.append(self._runs[-1] + 1 if allows(self._blanks, token) else 0)


def mask_words(vocabulary: int) -> int:
    return -(-vocabulary // 32)


def allows(mask: bytes | bytearray, token: int) -> bool:
    return 0 <= token < 8 * len(mask) and bool(mask[token // 8] >> token % 8 & 1)
