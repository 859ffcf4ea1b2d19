"""Reads each place where settings are written into a list of raw settings."""

import json
import re
import shlex
from collections.abc import Mapping
from dataclasses import replace

import yaml

from podllm.config.aliases import main_name
from podllm.config.findings import Findings
from podllm.config.raw import Origin, RawSetting
from podllm.fields.flags import split_flags
from podllm.fields.values import clean, means_unset, read_path
from podllm.fields.yaml_files import mistake, open_yaml, text_of
from podllm.system.text import UnreadableFile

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
        with open_yaml(read_path(name)) as root:
            if root and not isinstance(root, yaml.MappingNode):
                raise mistake(root, "it must hold lines such as 'max-num-seqs: 8'.")
            texts = [(key.value, text_of(node).strip()) for key, node in root.value] if root else []
    except UnreadableFile as error:
        findings.error(f"VLLM_CONFIG_FILE is unusable. {error.message}")
        return []
    return [
        _entry(str(key), "" if text == "~" else text, f"{key} in VLLM_CONFIG_FILE", Origin.VLLM)
        for key, text in texts
    ]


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
