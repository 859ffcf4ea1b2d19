"""`make check-vllm`: holds src/podllm/engine against a vLLM release, without running either."""
