"""vLLM's options, once they are parsed."""

import argparse
import re
from dataclasses import dataclass, field
from typing import Any

from podllm.config.aliases import variables
from podllm.config.raw import RawSetting


@dataclass
class EngineOptions:
    """vLLM's resolved options: those that the operator gave, and those that podllm chose."""

    args: argparse.Namespace
    given: dict[str, RawSetting] = field(default_factory=dict)
    automatic: set[str] = field(default_factory=set)

    def source(self, name: str) -> str:
        return self.given[name].source if name in self.given else variables(name)[0]

    def default(self, name: str, value: Any) -> None:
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
