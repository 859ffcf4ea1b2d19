"""Follows a short list of choices, for which guidance takes longer to start than to finish."""

from collections import defaultdict
from typing import Any

from podllm.engine.structured.matchers import Stuck, mask_words
from podllm.jobs.structured import dead_end

LONGEST_LIST = 1000
"""In characters. A mask takes up to one lookup for each byte."""


class Spellings:
    """The bytes of each ordinary token in guidance's tokenizer, and the tokens for given bytes."""

    def __init__(self, tokenizer: Any) -> None:
        self.eos, self.mask_bytes = tokenizer.eos_token, 4 * mask_words(tokenizer.vocab_size)
        ordinary = (
            one for one in range(tokenizer.vocab_size) if not tokenizer.is_special_token(one)
        )
        self.texts: dict[int, bytes] = {one: tokenizer.decode_bytes([one]) for one in ordinary}
        self._longest = max(map(len, self.texts.values()))
        self._tokens = defaultdict[bytes, list[int]](list)
        for token, text in self.texts.items():
            self._tokens[text].append(token)

    def beginning(self, text: bytes) -> set[int]:
        """Return the tokens that spell a start of `text`."""
        ends = range(1, min(len(text), self._longest) + 1)
        return {token for end in ends for token in self._tokens.get(text[:end], ())}


class ChoiceMatcher:
    def __init__(self, choices: list[bytes], spellings: Spellings, stops: frozenset[int]) -> None:
        self._spellings = spellings
        self._stops = {one for one in stops | {spellings.eos} if one < 8 * spellings.mask_bytes}
        self._rests = [choices]
        """After each token, what is left of the choices that still fit."""

    def mask(self) -> bytearray:
        rests, row = self._rests[-1], bytearray(self._spellings.mask_bytes)
        tokens = set[int]().union(*map(self._spellings.beginning, rests)) - self._stops
        if b"" in rests:
            tokens |= self._stops
        if not tokens:
            raise Stuck(dead_end().message)
        for token in tokens:
            row[token // 8] |= 1 << token % 8
        return row

    def accept(self, token: int) -> None:
        text = self._spellings.texts.get(token)
        rests = [one[len(text) :] for one in self._rests[-1] if text and one.startswith(text)]
        self._rests.append(rests)

    def rollback(self, count: int) -> None:
        del self._rests[-count:]
