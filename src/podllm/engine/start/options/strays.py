"""Reports settings that are unknown, removed or reserved."""

from vllm import envs

from podllm.config import Config, Settings
from podllm.config.aliases import REMOVED, TRANSLATED, main_name, variables, why_reserved
from podllm.config.raw import Origin
from podllm.engine.start.options.parser import Parser
from podllm.fields.names import hint, nearest

_NEAR_MISS = 0.85
_CONTAINER_NAMES = {"host", "port", "config", "help"}
"""As variables, these are so surely meant for something else that they get no warning."""
_OTHER_PROGRAMS = ("RUNPOD_", "HF_HUB_", "NVIDIA_", "NV_", "NCCL_", "CUDA_", "RAY_")


def report_strays(parser: Parser, config: Config) -> None:
    findings = config.findings
    settable = {name for name in parser.options if not why_reserved(name)}
    settable |= {*map(main_name, Settings.model_fields), *TRANSLATED, "vllm_config_file"}
    known = {variable for name in settable for variable in variables(name)} | {"VLLM_EXTRA_ARGS"}

    for given in config.entries:
        name = parser.name_of(given.name)
        if name in settable or (given.unset and given.origin is not Origin.CALLER):
            continue
        if name in parser.options and given.origin is Origin.CALLER:
            findings.error(f"{given.source} cannot be set: {why_reserved(name)}.")
        elif name in parser.options:
            if given.origin is Origin.VLLM or name not in _CONTAINER_NAMES:
                findings.warn(f"{given.source} is ignored: {why_reserved(name)}.")
        elif name in REMOVED:
            if not given.unset:
                findings.warn(f"{given.source} is ignored: {REMOVED[name]}.")
        elif given.origin is not Origin.VARIABLE:
            spell = "_" if given.origin is Origin.CALLER else "-"
            names = [variable.lower().replace("_", spell) for variable in known]
            advice = hint(name.replace("_", spell), names)
            findings.error(f"{given.source} is not an option of podllm or vLLM.{advice}")

    for variable, text in config.environ.items():
        name = parser.name_of(variable.lower())
        is_read = variable.isupper() and (name in parser.options or name in REMOVED)
        is_refused = any(error.startswith(f"{variable} ") for error in findings.errors)
        if text and not (is_read or is_refused) and (likely := _likely_meant(variable, known)):
            findings.warn(f"{variable} is not a setting and is ignored. Did you mean {likely}?")


def _likely_meant(variable: str, known: set[str]) -> str | None:
    if variable in known or variable in envs.environment_variables:
        return None
    if variable.startswith(_OTHER_PROGRAMS):
        return None
    bare = variable.upper().removeprefix("VLLM_").removeprefix("PODLLM_")
    return nearest(variable, known, _NEAR_MISS) or nearest(bare, known, _NEAR_MISS)
