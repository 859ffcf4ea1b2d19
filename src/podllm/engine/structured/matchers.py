"""One sequence's place in a constraint, under each kind of back end."""

from functools import cache, partial
from typing import Any, Protocol

import torch

from podllm.jobs.structured import dead_end

_MOST_BLANK_TOKENS = 8


class Stuck(Exception):
    """The sequence cannot go on. The text is for its caller."""


class OverLimit(Stuck):
    """It may go on under higher limits."""


class Matcher(Protocol):
    def mask(self) -> bytes | bytearray:
        """A bit for each token, set where it may come next. Any matcher's next call reuses it."""

    def accept(self, token: int) -> None: ...

    def rollback(self, count: int) -> None: ...


class GuidanceMatcher:
    """vLLM's own knows one stop token, and passes guidance's failure off as a finished answer."""

    def __init__(self, matcher: Any, tokenizer: Any, stop_tokens: frozenset[int]) -> None:
        self._matcher = matcher
        self._eos = tokenizer.eos_token
        self._stops = [one for one in stop_tokens - {self._eos} if one < tokenizer.vocab_size]
        self._row, tensor = _scratch_row(tokenizer.vocab_size)
        # `compute_bitmask` takes twice as long, most of it to make its `bytes`.
        self._fill_row = partial(matcher.unsafe_compute_mask_ptr, tensor.data_ptr(), len(self._row))

    def mask(self) -> bytearray:
        self._fill_row()
        if error := self._matcher.get_error():
            if error.startswith("NoExtension") or "doesn't satisfy the grammar" in error:
                raise Stuck(dead_end().message)
            raise OverLimit(f"structured_outputs is too costly to follow: {error.splitlines()[0]}")
        row = self._row
        for token in self._stops:
            at, bit = token // 8, 1 << token % 8
            row[at] = row[at] | bit if allows(row, self._eos) else row[at] & ~bit
        return row

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)  # The next mask reports a failure.

    def rollback(self, count: int) -> None:
        self._matcher.rollback(count)
        self._fill_row()  # Guidance would reuse the draft's last mask after other, like tokens.


class VllmMatcher:
    """For the back ends that are used through vLLM's `StructuredOutputGrammar`."""

    def __init__(self, grammar: Any, vocabulary: int) -> None:
        self._grammar = grammar
        self._row, self._tensor = _scratch_row(vocabulary)

    def mask(self) -> bytearray:
        self._grammar.fill_bitmask(self._tensor, 0)
        return self._row

    def accept(self, token: int) -> None:
        if not self._grammar.accept_tokens("", [token]):
            raise Stuck(dead_end().message)

    def rollback(self, count: int) -> None:
        self._grammar.rollback(count)


class BoundedBlanks:
    """Ends a run of white space, which JSON allows without end and a weak model never leaves."""

    def __init__(self, matcher: Matcher, blanks: bytes) -> None:
        self._matcher, self._blanks = matcher, blanks
        self._runs = [0]
        """After each token, the count of blank ones in a row."""

    def mask(self) -> bytes | bytearray:
        mask = self._matcher.mask()
        if self._runs[-1] < _MOST_BLANK_TOKENS:
            return mask
        if not (rest := int.from_bytes(mask, "little") & ~int.from_bytes(self._blanks, "little")):
            raise Stuck(dead_end().message)
        return rest.to_bytes(len(mask), "little")

    def accept(self, token: int) -> None:
        self._matcher.accept(token)
        self._runs.append(self._runs[-1] + 1 if allows(self._blanks, token) else 0)

    def rollback(self, count: int) -> None:
        self._matcher.rollback(count)
        del self._runs[-count:]


@cache
def _scratch_row(vocabulary: int) -> tuple[bytearray, Any]:
    row = bytearray(4 * mask_words(vocabulary))
    return row, torch.frombuffer(row, dtype=torch.int32).view(1, -1)


def mask_words(vocabulary: int) -> int:
    return -(-vocabulary // 32)


def allows(mask: bytes | bytearray, token: int) -> bool:
    return 0 <= token < 8 * len(mask) and bool(mask[token // 8] >> token % 8 & 1)
