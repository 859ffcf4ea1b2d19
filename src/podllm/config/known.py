"""Which variables set an option of podllm or vLLM, told without importing vLLM."""

from functools import cache
from importlib import resources

from podllm.config.aliases import TRANSLATED, main_name, opposite
from podllm.config.settings import Settings


@cache
def vllm_options() -> frozenset[str]:
    """A copy of the names, because deploying needs no vLLM. A test holds it to the real parser."""
    return frozenset(resources.files(__package__).joinpath("vllm_options.txt").read_text().split())


def is_option(variable: str) -> bool:
    name = main_name(variable.lower())
    is_vllms = not vllm_options().isdisjoint({name, opposite(name)})
    return variable.isupper() and (is_vllms or name in Settings.model_fields or name in TRANSLATED)
