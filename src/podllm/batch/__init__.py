"""`podllm batch`: reading data sets, writing results, resuming, Ray."""
