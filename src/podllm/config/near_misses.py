"""Refuses a misspelt variable where going on would serve another model, or serve it unguarded."""

import re
from collections.abc import Iterable, Mapping

from podllm.config.aliases import variables
from podllm.config.findings import Findings
from podllm.config.known import is_option
from podllm.config.raw import RawSetting
from podllm.fields.names import nearest, one_edit_away
from podllm.fields.values import clean, means_unset

_DECISIVE = (
    *("model", "revision", "code_revision", "tokenizer", "tokenizer_revision", "quantization"),
    *("hf_overrides", "chat_template", "lora_modules"),
    *("podllm_api_key", "allowed_routes", "allowed_media_domains", "default_system_prompt"),
)
# Other programs' variables must not stop a start: MODE is no MODEL, LLM_API_KEY no VLLM_API_KEY.
_SHORTEST, _SAME_START, _LIKENESS = 7, 3, 0.9


def refuse_near_misses(
    environ: Mapping[str, str], entries: Iterable[RawSetting], findings: Findings
) -> None:
    """Report each variable that nearly names a decisive setting which nothing else sets."""
    given = {entry.name for entry in entries if not entry.unset}
    unset = {
        _letters(one): one for name in _DECISIVE if name not in given for one in variables(name)
    }
    for variable, text in environ.items():
        meant = _nearest_of(unset, _letters(variable))
        if meant and not is_option(variable) and not means_unset(clean(text)):
            findings.error(f"{variable} is not a setting. Rename it to {meant}, or unset it.")


def _nearest_of(known: Mapping[str, str], letters: str) -> str | None:
    if re.fullmatch("PODLLM.*KEY", letters):
        return known.get("PODLLMAPIKEY")
    for typed in (letters, re.sub("^(VLLM|PODLLM)", "", letters)):
        alike = [n for n in known if len(n) >= _SHORTEST and n.startswith(typed[:_SAME_START])]
        if match := one_edit_away(typed, alike) or nearest(typed, alike, _LIKENESS):
            return known[match]
    return None


def _letters(variable: str) -> str:
    return re.sub(r"[\W_]", "", variable.upper())
