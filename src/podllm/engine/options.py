"""What the engine is started with: vLLM's parsed options, and podllm's choices beside them."""

import argparse
import re
from dataclasses import dataclass, field
from typing import Any

from podllm.config import Findings, Settings
from podllm.config.aliases import variables
from podllm.config.raw import RawSetting

AUTO = "auto"


@dataclass(frozen=True)
class Choice:
    """A parser's name, or `None`, and the reason."""

    name: str | None
    why: str


@dataclass(frozen=True)
class Parsers:
    """A model's parsers. One that is still to be found is named `AUTO`."""

    tool: Choice
    reasoning: Choice
    shows_tools: bool = True
    """Whether the chat template has a place for tools."""
    shows_calls: bool = True
    """Whether it has one for the tool calls of earlier turns."""

    def without_search(self, why: str) -> "Parsers":
        tool, reasoning = (
            Choice(None, why) if one.name == AUTO else one for one in (self.tool, self.reasoning)
        )
        return Parsers(tool, reasoning)


@dataclass
class EngineOptions:
    """vLLM's resolved options: those that the operator gave, and those that podllm chose."""

    args: argparse.Namespace
    settings: Settings
    findings: Findings
    given: dict[str, RawSetting] = field(default_factory=dict)
    automatic: set[str] = field(default_factory=set)
    parsers: Parsers | None = None
    confines_tool_parser: bool = False
    """Whether requests without tools are kept from the tool parser."""

    def source(self, name: str) -> str:
        return self.given[name].source if name in self.given else variables(name)[0]

    def default(self, name: str, value: Any) -> None:
        """Set an option, unless the operator did."""
        if name not in self.given:
            self.override(name, value)

    def override(self, name: str, value: Any) -> None:
        setattr(self.args, name, value)
        if name not in self.given:
            self.automatic.add(name)

    def with_variable_names(self, message: str) -> str:
        """Rewrite a message of vLLM's to name variables instead of flags and fields."""

        def rename(match: re.Match[str]) -> str:
            name = match[0].removeprefix("--").replace("-", "_")
            return self.source(name) if hasattr(self.args, name) else match[0]

        return re.sub(r"--[a-z][a-z-]+|(?<![\w/.-])[a-z]+(?:_[a-z]+)+(?![\w/-])", rename, message)
