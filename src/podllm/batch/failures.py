"""Counts what goes wrong in a batch, and stops one in which nearly everything does."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import count, islice
from typing import Any

from podllm.batch.progress import SavedRows
from podllm.batch.results import Result
from podllm.errors import InvalidRequest

_TRIAL_ROWS, _MOST_FAILURES = 100, 89
_MOST_CAUSES, _CAUSES_SHOWN, _LONGEST_CAUSE = 1000, 3, 400
_PARTICULARS = re.compile(r'"(\\.|[^"\\])*"|\B\'[^\']*\'|\S*\d\S*')


class Tally:
    """Counts the rows that failed, by their cause, and those with a cut-off or an empty answer."""

    def __init__(self) -> None:
        self.counts = {"failed": 0, "cut off": 0, "empty": 0}
        self.causes: Counter[str] = Counter()
        self._examples: dict[str, str] = {}

    def add(self, result: Result) -> None:
        if not result.failed:
            samples = _samples(result.body)
            self.counts["cut off"] += any(reason == "length" for _, reason in samples)
            self.counts["empty"] += any(said in ("", []) for said, _ in samples)
            return
        self.counts["failed"] += 1
        message = str(result.body["error"]["message"])[:_LONGEST_CAUSE]
        cause = _PARTICULARS.sub("", message)
        if cause in self.causes or len(self.causes) < _MOST_CAUSES:
            self.causes[cause] += 1
            self._examples.setdefault(cause, message)

    def describe(self, *kinds: str) -> list[str]:
        return [f"{self.counts[kind]:,} {kind}" for kind in kinds if self.counts[kind]]

    def commonest_causes(self) -> list[str]:
        return [
            f"{rows:,} failed like this: {self._examples[cause]}"
            for cause, rows in self.causes.most_common(_CAUSES_SHOWN)
        ]


class Trial:
    """Judges a run by its first rows in the input's order, since failures tend to come back first.

    Until they pass, no failure is saved, so a run that is stopped leaves them all to the next.
    """

    def __init__(self, saved: SavedRows, rows: int, *, keep_going: bool) -> None:
        unsaved = (position for position in count(saved.all_below) if position not in saved)
        is_short = rows - len(saved) < 2 * _TRIAL_ROWS
        self._awaited = set() if keep_going or is_short else set(islice(unsaved, _TRIAL_ROWS))
        self._tally = Tally()
        self._held: dict[int, Result] = {}

    def admit(self, results: Iterable[Result]) -> list[Result]:
        """Return the results that can be saved now, which may include earlier ones."""
        answered = []
        for result in results:
            if result.index in self._awaited:
                self._awaited.remove(result.index)
                if result.was_sent:  # The preview has warned of the others.
                    self._tally.add(result)
            if result.failed:
                self._held[result.index] = result
            else:
                answered.append(result)
        if self._worst() + len(self._awaited) > _MOST_FAILURES:
            return answered
        held, self._held = self._held, {}
        return [*answered, *held.values()]

    def check(self, describe_cost: Callable[[], str]) -> None:
        if self._worst() > _MOST_FAILURES:
            raise InvalidRequest(
                f"Stopped, since of the first {_TRIAL_ROWS} rows "
                f"{self._tally.commonest_causes()[0]}\n{describe_cost()}\n"
                "The failed rows are not saved. Mend the cause and run the command again, with "
                "--overwrite if you change an option. To accept the failures, add --keep-going."
            )

    def _worst(self) -> int:
        return max(self._tally.causes.values(), default=0)


def _samples(body: dict[str, Any]) -> list[tuple[Any, Any]]:
    """Return what each sample of an answered row says, and why it ended."""
    if "response" not in body:
        said, reasons = body.get("content") or body.get("output", ()), body.get("finish_reason", ())
    elif isinstance(answer := body["response"]["body"], dict):
        choices = answer.get("choices") or ()
        said = [one.get("text", (one.get("message") or {}).get("content")) for one in choices]
        reasons = [one.get("finish_reason") for one in choices]
        if answer.get("stop_reason") == "max_tokens" or answer.get("status") == "incomplete":
            return [(None, "length")]  # From /v1/messages or /v1/responses.
    else:
        return []
    return [
        (None if reason == "tool_calls" else text.strip() if type(text) is str else text, reason)
        for text, reason in zip(said, reasons, strict=False)
    ]
