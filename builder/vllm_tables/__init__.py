"""`make vllm-tables`: reads from vLLM what `podllm plan` must know without it."""
