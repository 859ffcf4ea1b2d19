"""Which variables go to the workers: the settings of podllm, vLLM and the hub, and no others."""

import os
import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

from podllm.client.lookup import is_load_balancer, is_reference
from podllm.client.management import Json
from podllm.config import Config, Findings, Settings
from podllm.config.aliases import RENAMED, main_name, opposite, variables
from podllm.config.known import is_option, vllm_options
from podllm.config.settings import ALWAYS_ON
from podllm.deploy.choices import Choices
from podllm.errors import InvalidRequest
from podllm.fields.names import hint
from podllm.fields.values import clean, means_unset
from podllm.system.logs import is_secret_name, redact

NAME = r"[A-Za-z_]\w*"
INIT_TIMEOUT = "RUNPOD_INIT_TIMEOUT"
"""`podllm deploy` sets this itself, so a file need not have it."""
_LIBRARIES = ("VLLM_*", "HF_ENDPOINT", "HF_HUB_*", "HF_XET_*", INIT_TIMEOUT)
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
    if not all(re.match(f"{NAME}=", text, re.ASCII) for text in assignments):
        raise InvalidRequest("--env must be NAME=VALUE.")  # What came may be a secret.
    return dict(text.split("=", 1) for text in assignments)


def known_settings() -> list[str]:
    names = {*vllm_options(), *Settings.model_fields}
    return [variable for name in names for variable in variables(name) if is_setting(variable)]


def visible_variables(endpoint: Json) -> dict[str, str]:
    """The endpoint's variables, less those that only repeat its type or its scaling."""
    implied = {"LOAD_BALANCER": "true", "PORT": "80", "PORT_HEALTH": "80"}
    env = endpoint.get("env") or {}
    if not is_load_balancer(endpoint) or env.get("PORT") != "80":
        implied = {}
    implied[ALWAYS_ON] = "true"
    return {name: value for name, value in env.items() if value != implied.get(name)}


def is_shown(name: str, value: str) -> bool:
    """Whether a value may be printed. A variable that podllm does not know may be a secret."""
    is_known = is_setting(name) or name in ("PORT", "PORT_HEALTH")
    return not value or ((is_known or is_reference(value)) and redact(value) == value)


def wanted_variables(
    choices: Choices, before: Mapping[str, str], environ: Mapping[str, str], findings: Findings
) -> dict[str, str]:
    """Put the given variables on top of the endpoint's own, which a file replaces instead."""
    if choices.from_file:
        env = {name: value for name, value in before.items() if name == INIT_TIMEOUT} | choices.env
    else:
        env = _overlaid(before, _from_shell(choices, before, environ))
        env = _overlaid(env, choices.env)
    for name in choices.unset:
        if _setting(name) in map(_setting, choices.env):
            raise InvalidRequest(f"{name} is both given and unset. Leave one of the two out.")
        if _setting(name) not in map(_setting, env):
            findings.warn(f"The endpoint has no {name} to unset.{hint(name, before)}")
    env = _without(env, choices.unset)
    env = with_setting(with_setting(env, "model", choices.model), "max_model_len", choices.context)
    most = Config(env).settings.max_concurrency
    if most and (choices.concurrency or 0) > most:
        env = with_setting(env, "max_concurrency", choices.concurrency)
    return env


def _from_shell(
    choices: Choices, before: Mapping[str, str], environ: Mapping[str, str]
) -> dict[str, str]:
    """This machine's settings, less its secrets and those that would replace a reference."""
    references = [name for name, value in before.items() if is_reference(value)]
    found = _without(settings_in(environ), [*references, *choices.env, *choices.unset])
    for name, value in list(found.items()):
        if redact(value) == value or is_reference(value):
            continue
        if is_secret_name(name):
            del found[name]
        elif _matches(name, _LIBRARIES) and value != before.get(name):
            raise InvalidRequest(
                f"{name} holds a secret, which is sent only when named. Take the secret out, or "
                f'add --env {name}="${name}".'
            )
    return found


def _setting(variable: str) -> str:
    """One name for all the variables that set the same thing."""
    if not is_setting(variable):
        return variable
    name = main_name(variable.lower())
    return RENAMED.get(name) or max(name, opposite(name))


def _without(env: Mapping[str, str], names: Iterable[str]) -> dict[str, str]:
    removed = set(map(_setting, names))
    return {name: value for name, value in env.items() if _setting(name) not in removed}


def _overlaid(env: Mapping[str, str], given: Mapping[str, str]) -> dict[str, str]:
    return {**_without(env, given), **given}


def warn_of_unsent(
    choices: Choices,
    env: Mapping[str, str],
    environ: Mapping[str, str],
    from_dotenv: list[str],
    findings: Findings,
) -> None:
    """Name the variables of this machine that one might expect the workers to get."""
    others = [name for name in from_dotenv if not (is_setting(name) or name.startswith("RUNPOD_"))]
    if left := [name for name in others if name not in env]:
        findings.warn(f"Not sent from .env: {', '.join(left)}. To send one, use --env NAME=VALUE.")
    settings = _without(settings_in(environ), [*choices.env, *choices.unset])
    differing = [name for name, value in settings.items() if value != env.get(name)]
    held = [name for name in differing if is_secret_name(name) or is_reference(env.get(name, ""))]
    if held:
        findings.warn(f"Not sent unless named with --env: {', '.join(held)}.")


def warn_of_local_paths(
    before: Mapping[str, str], env: Mapping[str, str], findings: Findings
) -> None:
    for name, value in env.items():
        is_path = _PATH.fullmatch(value) or main_name(name.lower()) == "model"
        if is_path and value != before.get(name) and os.path.exists(os.path.expanduser(value)):
            findings.warn(
                f"{name} names a path on this machine, which is not uploaded. "
                "The workers need it too, in their image or on their volume."
            )
