"""Block-sparse attention for long prompts, after MInference 1.0 (Jiang et al., 2024).

`startup` runs in podllm's process, `patch_scheduler` in the engine's core, and `worker` with
the back ends in each of vLLM's workers. `sparsity` holds the rules that they share.
"""
