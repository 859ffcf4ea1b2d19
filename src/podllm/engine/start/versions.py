"""The vLLM releases that podllm has been checked against."""

TESTED_VLLM = ("0.32.0",)


def untested_warning(version: str) -> str | None:
    if version.partition("+")[0] in TESTED_VLLM:
        return None
    return (
        f"podllm has not been tested with vLLM {version}, only with {', '.join(TESTED_VLLM)}. "
        "It will try all the same."
    )
