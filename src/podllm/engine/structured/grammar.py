"""A sequence's grammar, as vLLM's scheduler sees it."""

import weakref
from collections.abc import Callable
from itertools import count
from typing import Any

from vllm.v1.structured_output.backend_types import StructuredOutputGrammar

from podllm.engine.structured.masks import Order
from podllm.engine.structured.matchers import Stuck, allows

PROCESS_LOST = "The process that followed structured_outputs was lost."
"""A stop reason that is the host's fault."""

_numbers = count()


class DeferredGrammar(StructuredOutputGrammar):  # type: ignore[misc]
    """Only notes the masks that vLLM asks for, so that a whole step's are computed together.

    A sampled token is judged by the mask that it was sampled under. A draft is taken on trust: if
    it does not fit, its mask has the sampler reject it.
    """

    def __init__(
        self, request: Any, job: int, constraint: Any, enlist: Callable[["DeferredGrammar"], None]
    ) -> None:
        self.number, self.job, self.constraint = next(_numbers), job, constraint
        self.failure: Stuck | None = None
        self._request: Any = weakref.proxy(request)  # A cycle would keep the matcher in memory.
        self._stop_tokens = frozenset(request.sampling_params.all_stop_token_ids)
        self._enlist = enlist
        self._tokens: list[int] = []
        self._drafts: list[int] = []
        self._rows: dict[int, int] = {}
        self._masks: dict[int, bytes | Stuck] = {}
        """These two are by the count of tokens that come before."""
        self._terminated = False
        self.is_in_pool = False
        self._matcher: tuple[object, int] = None, 0
        """Where its matcher is, and how many tokens that has taken."""

    def fill_bitmask(self, bitmask: Any, index: int) -> None:
        if not self._rows:
            self._masks = {}
            self._enlist(self)
        self._rows[len(self._tokens)] = index

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        for token in tokens:
            if self._terminated:
                break
            mask = self._masks.get(len(self._tokens))
            if isinstance(mask, Stuck):
                self._request.stop_reason = str(mask)
                return False
            if mask is not None and not allows(mask, token):
                return False
            self._tokens.append(token)
            self._terminated = token in self._stop_tokens
        return True

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        """vLLM also asks here which of the tokens that end reasoning may begin the answer."""
        if self._terminated or not tokens:
            return []
        if not self._tokens and not allows(self.constraint.first_mask, tokens[0]):
            return []
        stops = (at for at, token in enumerate(tokens, 1) if token in self._stop_tokens)
        return tokens[: next(stops, None)]

    def rollback(self, num_tokens: int) -> None:
        if num_tokens:
            self._drafts, self._terminated = self._tokens[-num_tokens:], False
            del self._tokens[-num_tokens:]

    def is_terminated(self) -> bool:
        return self._terminated

    def reset(self) -> None:
        raise NotImplementedError("vLLM's engine never resets a grammar.")

    def order(self, place: object) -> Order:
        """Return this step's order. In a new place, a matcher is built from all the tokens."""
        (known_at, taken), length = self._matcher, len(self._tokens)
        self._matcher = place, length
        start = None if known_at is place else (self.constraint.path, self._stop_tokens)
        rows = list(map(self._rows.get, range(length, max(self._rows) + 1)))
        tokens = self._tokens[0 if start else taken :]
        return self.number, self.job, start, tokens, self._drafts, rows

    def finish(self, shared: Any, width: int, end: tuple[int, Stuck | None] | None) -> None:
        """Keep the step's masks. A row with none allows only a stop token, which adds no text."""
        filled, cause = (0, self.failure) if self.failure else end or (None, None)
        if filled == 0:
            self.failure = cause
        for length, row in self._rows.items():
            at = row * width
            if filled is None or length - len(self._tokens) < filled:
                self._masks[length] = shared[at : at + width]
            else:
                stop = min(self._stop_tokens, default=0)
                shared[at : at + width] = bytes(width)
                shared[at + stop // 8] = 1 << stop % 8
                self._masks[length] = cause or b""
        self._rows = {}
