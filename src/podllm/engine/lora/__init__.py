"""LoRA adapters in a running engine."""

from argparse import Namespace


def runs_on_ray(args: Namespace) -> bool:
    """Then the workers are Ray's processes, in which podllm's patches are missing."""
    return "ray" in (args.distributed_executor_backend, args.data_parallel_backend)
