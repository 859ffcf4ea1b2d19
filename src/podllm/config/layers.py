"""Reads each place where settings are written into a list of raw settings."""

import json
import re
import shlex
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import yaml

from podllm.config.aliases import main_name
from podllm.config.findings import Findings
from podllm.config.raw import Origin, RawSetting
from podllm.fields.flags import split_flags
from podllm.fields.values import as_text, clean, means_unset
from podllm.system.text import read_text

_FREE_TEXT = ("default_system_prompt", "chat_template")
"""No form or file has quoted what a caller passes, so these keep their quotes and spaces."""


def from_variables(environ: Mapping[str, str]) -> list[RawSetting]:
    return [
        RawSetting(name.lower(), clean(value), name, Origin.VARIABLE)
        for name, value in environ.items()
        if name.isupper()
    ]


def from_caller(options: Mapping[str, str]) -> list[RawSetting]:
    entries = [_entry(name, text, name, Origin.CALLER) for name, text in options.items()]
    return [
        given if main_name(given.name) in _FREE_TEXT else replace(given, text=clean(given.text))
        for given in entries
    ]


def from_config_file(name: str, findings: Findings) -> list[RawSetting]:
    """Read a file made for `vllm serve --config`."""
    if means_unset(name := clean(name)):
        return []
    try:
        # Text copied from a web page brings no-break spaces, which YAML takes for letters.
        text = read_text(Path(name).expanduser()).replace(":\xa0", ": ")
        root = yaml.compose(text, yaml.SafeLoader)
        if root is None:
            return []
        if not isinstance(root, yaml.MappingNode):
            raise ValueError("it must hold lines such as 'max-num-seqs: 8'")
        entries = [(str(key.value), _node_text(node)) for key, node in root.value]
    except (OSError, ValueError, yaml.YAMLError) as error:
        findings.error(f"VLLM_CONFIG_FILE ({name}) cannot be read: {_reason(error)}.")
        return []
    return [_entry(key, text, f"{key} in VLLM_CONFIG_FILE", Origin.VLLM) for key, text in entries]


def _node_text(node: yaml.Node) -> str:
    # A plain value stays as typed: YAML would read the revision 1.10 as 1.1.
    if isinstance(node, yaml.ScalarNode):
        return "" if node.value == "~" else str(node.value).strip()
    return as_text(yaml.safe_load(yaml.serialize(node)))


def _reason(error: Exception) -> str:
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        return f"{error.problem}, in line {error.problem_mark.line + 1}"
    return str(getattr(error, "strerror", None) or error)


def from_extra_arguments(line: str, findings: Findings) -> list[RawSetting]:
    """Read a `vllm serve` command line."""
    try:
        words = shlex.split(line.replace("\\\n", " "))
        if len(words) == 1 and clean(line) != line.strip():
            words = shlex.split(clean(line))
    except ValueError as error:
        findings.error(f"VLLM_EXTRA_ARGS cannot be split as a shell would: {error}.")
        return []
    if means_unset(" ".join(words)):
        return []
    if words[:2] == ["vllm", "serve"]:
        words = words[2:]
    words = [re.sub(r"^-O(?=\w)", "-O=", word) for word in words]
    model, flags = split_flags(words, like_vllm=True)
    return [_argument(*flag) for flag in ([("--model", model), *flags] if model else flags)]


def _argument(flag: str, values: list[str]) -> RawSetting:
    source = f"{flag} in VLLM_EXTRA_ARGS"
    if flag.endswith("+"):
        flag, text = flag[:-1], json.dumps(",".join(values).split(","))
    elif values:
        text = values[0].strip() if len(values) == 1 else json.dumps(values)
    else:
        flag, negated = re.subn(r"^--no[-_]", "--", flag)
        text = "false" if negated else "true"
    flag = {"-O": "--optimization-level"}.get(flag, flag)
    flag = re.sub(r"^-sc\b", "--speculative-config", flag)
    return _entry(flag, text, source, Origin.VLLM, bare=not values)


def _entry(written: str, text: str, source: str, origin: Origin, bare: bool = False) -> RawSetting:
    name, *keys = written.strip().removeprefix("--").split(".")
    if not name.startswith("-"):  # A short flag waits for vLLM's parser to name it.
        name = name.lower().replace("-", "_")
    return RawSetting(name, text, source, origin, tuple(keys), bare)
