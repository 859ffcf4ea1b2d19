"""Problems are collected, so that an operator learns of them all in one start."""

from dataclasses import dataclass, field

from podllm.errors import StartupError


@dataclass
class Findings:
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def raise_errors(self) -> None:
        if self.errors:
            raise StartupError("\n".join(self.errors))
