"""A speed-up: counts ranks by row. vLLM 0.32's CPU would compile, or copy the batch as int64."""

import torch
from vllm.v1.sample import sampler

from podllm.system.patching import wrap


def _count_ranks(_original: object, scores: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
    return torch.stack([row.count_nonzero() for row in scores >= chosen])


wrap(sampler, "batched_count_greater_than", _count_ranks, "score a prompt beside other jobs")
