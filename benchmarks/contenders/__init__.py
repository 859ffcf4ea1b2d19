"""The programs that podllm is measured against, and its own offline one. Each is a process."""
