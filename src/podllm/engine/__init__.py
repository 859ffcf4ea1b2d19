"""Everything that touches vLLM. Importing this package itself loads nothing heavy."""
