"""vLLM's options, derived from its own parser."""
