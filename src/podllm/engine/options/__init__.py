"""vLLM's options, derived from its own parser. These modules import vLLM, but for `variables`."""
