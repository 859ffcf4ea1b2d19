"""A running vLLM: generating, its in-process app, fairness and health."""
