"""One setting as it was written, before anyone knows its type."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto

from podllm.config.aliases import COMMON_WORDS, ZERO_IS_UNSET
from podllm.fields.names import nearest
from podllm.fields.values import json_or_text, means_unset

_LONGEST_QUOTE = 120
_MISSPELT = 0.75


class Origin(Enum):
    VARIABLE = auto()
    """May be meant for another program."""
    VLLM = auto()
    """Written for `vllm serve`: the YAML file or the extra arguments."""
    CALLER = auto()
    """Passed to podllm itself, from Python or as a flag."""


@dataclass(frozen=True)
class RawSetting:
    """A setting as text, with where it came from."""

    name: str
    text: str
    source: str
    """The variable or flag, as error messages name it."""
    origin: Origin
    keys: tuple[str, ...] = ()
    """Where it goes inside a JSON option, when it is only a piece of one."""
    bare: bool = False
    """A flag with no value after it."""

    @property
    def unset(self) -> bool:
        return means_unset(self.text) or (
            self.name in ZERO_IS_UNSET and not self.bare and json_or_text(self.text) == 0
        )

    def refusal(self, wanted: object) -> str:
        shown = self.text[:_LONGEST_QUOTE] + "..." * (len(self.text) > _LONGEST_QUOTE)
        return f"{self.source} must be {wanted}, got {'no value' if self.bare else repr(shown)}."

    def is_another_programs(self, choices: Iterable[str]) -> bool:
        """Whether it is a variable with a common name, and a value unlike any of `choices`."""
        is_common = self.origin is Origin.VARIABLE and self.name in COMMON_WORDS
        return is_common and not self.unset and not nearest(self.text, choices, _MISSPELT)

    def ignored(self, choices: Iterable[str]) -> str:
        return f"{self.source} is ignored, since it is not one of {', '.join(choices)}."
