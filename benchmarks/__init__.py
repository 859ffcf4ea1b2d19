"""Measures podllm: `make bench` for speed, `make soak` for reliability."""
