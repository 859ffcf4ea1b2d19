"""One sequence's place in a constraint, under each kind of back end."""

from typing import Any, Protocol

import numpy as np
import torch

from podllm.jobs.structured import dead_end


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


def mask_words(vocabulary: int) -> int:
    return -(-vocabulary // 32)


def allows(mask: bytes | bytearray, token: int) -> bool:
    return 0 <= token < 8 * len(mask) and bool(mask[token // 8] >> token % 8 & 1)
