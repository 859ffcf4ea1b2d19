"""What is chosen for a model, and why."""

from dataclasses import dataclass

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

    def without_search(self, why: str) -> "Parsers":
        tool, reasoning = (
            Choice(None, why) if one.name == AUTO else one for one in (self.tool, self.reasoning)
        )
        return Parsers(tool, reasoning)
