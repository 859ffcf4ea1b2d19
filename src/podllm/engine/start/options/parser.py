"""Parses raw settings into vLLM's options."""

import argparse
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from typing import NoReturn

from vllm.utils.argparse_utils import FlexibleArgumentParser

from podllm.config import Config, Settings
from podllm.config.aliases import opposite, why_reserved
from podllm.config.raw import RawSetting
from podllm.config.resolve import combine
from podllm.engine.options import EngineOptions
from podllm.engine.start.options.convert import convert, is_choice
from podllm.fields.values import read_boolean

try:
    from vllm.entrypoints.launchers import cli_args as cli_args
except ImportError:
    from vllm.entrypoints.common import cli_args as cli_args


class Parser(FlexibleArgumentParser):  # type: ignore[misc]
    """vLLM's parser, asked about one option at a time so that every bad value is found."""

    def __init__(self) -> None:
        super().__init__()
        cli_args.make_arg_parser(self)
        self.options: dict[str, argparse.Action] = {action.dest: action for action in self._actions}
        self._names: dict[str, str] = {
            flag[2:].replace("-", "_") if flag.startswith("--") else flag: action.dest
            for action in self._actions
            for flag in action.option_strings
            if not flag.startswith("--no-")
        }

    def name_of(self, written: str) -> str:
        return self._names.get(written, written)

    def error(self, message: str) -> NoReturn:
        raise ValueError(f"what vLLM accepts ({message})")


def parse_options(parser: Parser, config: Config) -> EngineOptions:
    entries: dict[str, list[RawSetting]] = defaultdict(list)
    for given in config.entries:
        name = parser.name_of(given.name)
        if name not in parser.options or why_reserved(name) or name in Settings.model_fields:
            continue
        if given.is_another_programs(choices := parser.options[name].choices or ()):
            config.findings.warn(given.ignored(choices))
            continue
        if name == opposite(given.name):
            with suppress(ValueError):  # It is refused below, as it was written.
                given = replace(given, text=str(not read_boolean(given.text)))
        if not given.unset or is_choice(parser.options[name], given.text):
            entries[name].append(replace(given, name=name))

    engine = EngineOptions(parser.parse_args([]), config.settings, config.findings)
    for name, layers in entries.items():
        winner, action = combine(layers), parser.options[name]
        assert winner
        try:
            value = convert(action, winner)
            if action.nargs == 0:
                setattr(engine.args, name, value)
            else:
                action(parser, engine.args, value, action.option_strings[0])
            engine.given[name] = winner
        except ValueError as wanted:
            config.findings.error(winner.refusal(wanted))
    return engine
