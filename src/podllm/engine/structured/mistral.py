"""vLLM 0.32 allows a mistral-common that it cannot call. Requirements cannot say so."""

from packaging.version import Version


def mismatch_warning(vllm: str, mistral_common: str) -> str | None:
    if not vllm.startswith("0.32.") or Version(mistral_common).release < (1, 13):
        return None
    return (
        f"vLLM {vllm} cannot build this model's tool grammars with mistral-common "
        f"{mistral_common}, so chats that use its tool parser fail. Install "
        "'mistral-common<1.13', or a later vLLM."
    )
