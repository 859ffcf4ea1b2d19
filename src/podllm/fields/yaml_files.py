"""Reads a YAML file as nodes, which know their line and keep a value as it was typed."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import yaml

from podllm.fields.values import as_text
from podllm.system.text import UnreadableFile, read_text, unreadable

_BEFORE_A_VALUE = re.compile(r"(?m)^[ \xa0-]*(?:[\w.-]+:\xa0+)?")


class _Loader(yaml.SafeLoader):
    """Takes no-break spaces, which a copy from a web page has, as layout. A value keeps its own."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._layout = _BEFORE_A_VALUE.sub(lambda lead: lead[0].replace("\xa0", " "), text) + "\0"

    def peek(self, index: int = 0) -> str:
        """The scanner finds the structure with this, and copies values from the text itself."""
        character = self._layout[self.index + index]
        return character.replace("\xa0", " ") if self.flow_level else character


@contextmanager
def open_yaml(path: Path) -> Iterator[yaml.Node | None]:
    """Yield the file's root. A fault, or a `mistake` in the block, raises `UnreadableFile`."""
    try:
        yield yaml.compose(text := read_text(path), _Loader)
    except OSError as error:
        raise UnreadableFile(f"{path} cannot be read: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:  # Its own text quotes the line, which may hold a secret.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = str(error.problem)
        raise unreadable(path, line, problem if problem[-1] in ".?" else f"{problem}.") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        cause = f"the character U+{error.character:04X} is not allowed in YAML."
        raise unreadable(path, line, cause) from None


def mistake(node: yaml.Node, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


def text_of(node: yaml.Node) -> str:
    """A plain value as it is typed, since YAML would read 1.10 as 1.1. Any other as JSON."""
    if isinstance(node, yaml.ScalarNode):
        return str(node.value)
    try:
        return as_text(yaml.safe_load(yaml.serialize(node)))
    except yaml.YAMLError:
        raise mistake(node, 'put the value in quotes, as in "{{ RUNPOD_SECRET_hf }}".') from None
