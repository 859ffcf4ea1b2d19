"""Translates one layer of settings to today's names, and warns where two names disagree."""

import json
import re
from contextlib import suppress
from dataclasses import replace

from podllm.config.aliases import RENAMED, TASKS, main_name, variables
from podllm.config.findings import Findings
from podllm.config.raw import Origin, RawSetting
from podllm.fields.values import json_or_text, read_boolean, read_list


def translate(layer: list[RawSetting], findings: Findings) -> list[RawSetting]:
    """Rename the entries, and order them so that the winning name comes last."""
    ranked: list[tuple[int, RawSetting]] = []
    for given in layer:
        name = main_name(given.name)
        if name == "task" and given.is_another_programs(TASKS):
            findings.warn(given.ignored(TASKS))
            continue
        try:
            successors = _successors(given) if not given.unset else None
        except ValueError as wanted:
            findings.error(given.refusal(wanted))
            continue
        if successors is None:
            ranked.append((-variables(name).index(given.name.upper()), replace(given, name=name)))
        else:
            ranked += [(-100, successor) for successor in successors]  # Today's name wins.
    entries = [given for _, given in sorted(ranked, key=lambda pair: (bool(pair[1].keys), pair[0]))]
    winners = {(given.name, given.keys): given for given in entries if not given.unset}
    for given in entries:
        winner = winners.get((given.name, given.keys), given)
        if not given.unset and _meaning(given) != _meaning(winner):
            findings.warn(
                f"{given.source} is given twice; the last is used."
                if given.source == winner.source
                else f"{winner.source} and {given.source} disagree; {winner.source} is used."
            )
    return entries


def _successors(given: RawSetting) -> list[RawSetting] | None:
    """Today's form of an old setting, or None. Raises `ValueError`, saying what is wanted."""
    text = given.text
    if given.name in RENAMED:
        name, _, key = RENAMED[given.name].partition(".")
        if key == "model" and text in ("[ngram]", "ngram"):
            key, text = "method", "ngram"
        if key not in ("", "method", "model", "quantization") and not text.isdecimal():
            raise ValueError("a whole number")
        return [replace(given, name=name, keys=(key,) if key else given.keys, text=text)]
    if given.name == "api_key":
        keys = json_or_text(text) if given.origin is Origin.VLLM else None
        keys = keys if isinstance(keys, list) else [text]
        if given.bare or len(keys) != 1:
            raise ValueError("one key")
        return [replace(given, name="podllm_api_key", text=str(keys[0]))]
    if given.name == "disable_log_requests":
        return [replace(given, name="enable_log_requests", text=json.dumps(not read_boolean(text)))]
    if given.name == "task":
        if text.lower() not in TASKS:
            raise ValueError(f"one of {', '.join(TASKS)}")
        return [replace(given, name=name, text=new) for name, new in TASKS[text.lower()].items()]
    if given.name == "limit_mm_per_prompt" and not given.keys and re.match(r"\w+ *=", text):
        pairs = [re.fullmatch(r"(\w+) *= *(\d+)", item) for item in read_list(text)]
        if not all(pairs):
            raise ValueError('JSON such as {"image": 2}, or pairs such as image=2,video=1')
        return [replace(given, text=json.dumps({pair[1]: int(pair[2]) for pair in pairs if pair}))]
    return None


def _meaning(given: RawSetting) -> object:
    with suppress(ValueError):
        return read_boolean(given.text)
    return json_or_text(given.text)
