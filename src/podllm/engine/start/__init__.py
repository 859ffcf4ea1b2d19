"""Starting vLLM: its options, the pre-flight, the model's files, fork or spawn, and caches."""
