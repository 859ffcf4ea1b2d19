"""Collects the problems of a start, so that an operator learns of them all at once."""

from dataclasses import dataclass, field

from podllm.errors import HostError, StartupError
from podllm.system.logs import redact


@dataclass
class Findings:
    """The errors and warnings of a start."""

    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    host_faults: list[str] = field(default_factory=list)
    """What a restart, or another host, may cure."""

    def error(self, message: str) -> None:
        if message not in self.errors:
            self.errors.append(message)

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)

    def add(self, failure: StartupError) -> None:
        kind = self.host_faults if isinstance(failure, HostError) else self.errors
        if failure.message not in kind:
            kind.append(failure.message)

    @property
    def problems(self) -> list[str]:
        return self.errors + self.host_faults

    def raise_errors(self) -> None:
        if self.problems:
            kind = StartupError if self.errors else HostError
            raise kind(redact("\n".join(self.problems)))
