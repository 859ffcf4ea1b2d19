"""Which variables go to the workers: the settings of podllm, vLLM and the hub, and no others."""

import os
import re
from collections.abc import Mapping
from fnmatch import fnmatchcase

from podllm.config import Config, Findings
from podllm.config.aliases import main_name, variables
from podllm.config.known import is_option
from podllm.errors import InvalidRequest
from podllm.fields.values import clean, means_unset

_LIBRARIES = ("VLLM_*", "HF_ENDPOINT", "HF_HUB_*", "HF_XET_*", "RUNPOD_INIT_TIMEOUT")
# These describe this machine, or guard its own servers.
_LOCAL = (
    *("PODLLM_API_KEY", "VLLM_API_KEY", "VLLM_HOST_IP", "VLLM_PORT", "VLLM_CPU_*", "VLLM_*_ROOT"),
    *("VLLM_*_CACHE_DIR", "VLLM_TARGET_DEVICE", "HF_*_CACHE", "HF_HUB_OFFLINE"),
)
_PATH = re.compile(r"[^\0]*/[^\0]*|[\w.-]+\.(ya?ml|jinja|json|py)")


def is_setting(variable: str) -> bool:
    is_known = is_option(variable) or _matches(variable, _LIBRARIES)
    return is_known and not _matches(variable, _LOCAL)


def _matches(variable: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(variable, pattern) for pattern in patterns)


def settings_in(environ: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value
        for name, value in sorted(environ.items())
        if is_setting(name) and not means_unset(clean(value))
    }


def with_setting(environ: Mapping[str, str], name: str, value: object) -> dict[str, str]:
    """Put a value from the command line, if there is one, in place of every spelling of `name`."""
    if value is None:
        return dict(environ)
    spellings = variables(name)
    changed = {key: text for key, text in environ.items() if key not in spellings}
    changed[spellings[0]] = str(value)
    winner = Config(changed).get(name)
    if winner and winner.text != clean(str(value)):
        raise InvalidRequest(f"{winner.source} would overrule {value}. Remove one of the two.")
    return changed


def read_assignments(assignments: list[str]) -> dict[str, str]:
    if not all(re.match(r"[A-Za-z_]\w*=", text, re.ASCII) for text in assignments):
        raise InvalidRequest("--env must be NAME=VALUE.")  # What came may be a secret.
    return dict(text.split("=", 1) for text in assignments)


def warn_of_local_things(
    environ: Mapping[str, str], sent: Mapping[str, str], findings: Findings
) -> None:
    in_file = [name for name, value in environ.items() if value and name not in os.environ]
    left = [name for name in in_file if name not in sent and not name.startswith("RUNPOD_")]
    if left := [name for name in left if not is_setting(name)]:
        findings.warn(f"Not sent from .env: {', '.join(left)}. To send one, use --env NAME=VALUE.")
    for name, value in sent.items():
        is_path = _PATH.fullmatch(value) or main_name(name.lower()) == "model"
        if is_path and os.path.exists(os.path.expanduser(value)):
            findings.warn(
                f"{name} names a path on this machine, which is not uploaded. "
                "The workers need it too, in their image or on their volume."
            )
