"""Gives each row of a batch its own job's adapter, in two places where vLLM does not."""

from collections.abc import Callable
from typing import Any

import torch
from vllm.lora.layers.logits_processor import LogitsProcessorWithLoRA
from vllm.lora.ops.torch_ops import lora_ops
from vllm.lora.punica_wrapper import punica_cpu
from vllm.lora.punica_wrapper.punica_base import PunicaWrapperBase

from podllm.system.patching import require

require(
    "score prompts with LoRA on",
    lambda: (PunicaWrapperBase.add_lora_logits, PunicaWrapperBase.token_lora_indices),
)
require(
    "keep one job's adapter from another",
    lambda: (lora_ops.bgmv_expand, lora_ops.bgmv_expand_slice, punica_cpu.bgmv_expand),
)


def keep_rows_apart(worker: Any) -> None:
    """Call it once, when the model is loaded."""
    model = worker.get_model()
    for module in model.modules():
        if isinstance(module, LogitsProcessorWithLoRA):
            _PromptScoring(worker.model_runner, model, module.punica_wrapper)
            break
    lora_ops.bgmv_expand = punica_cpu.bgmv_expand = _skipping_plain_rows(lora_ops.bgmv_expand)
    lora_ops.bgmv_expand_slice = _skipping_plain_rows(lora_ops.bgmv_expand_slice)


def _skipping_plain_rows(expand: Callable[..., None]) -> Callable[..., None]:
    """A row with no adapter has slot -1, which vLLM 0.32's CPU code takes for the last slot."""

    def patched(rows: Any, weights: Any, output: Any, slots: Any, *args: Any, **kw: Any) -> None:
        expand(rows.masked_fill((slots < 0)[:, None], 0), weights, output, slots, *args, **kw)

    return patched


class _PromptScoring:
    """The output layer looks adapters up by sequence, but prompt logprobs have a row per token.

    Left alone, that kills the engine on a CPU, and on a GPU gives the wrong rows an adapter.
    """

    def __init__(self, runner: Any, model: Any, kernels: Any) -> None:
        self._kernels = kernels
        self._batch: torch.Tensor | None = None
        """The step's hidden states, while its prompts are scored."""
        self._first_token = 0
        self._vllm_logits, model.compute_logits = model.compute_logits, self._compute_logits
        self._vllm_add, kernels.add_lora_logits = kernels.add_lora_logits, self._add_adapters
        try:
            runner._get_prompt_logprobs_dict = self._scoring(runner._get_prompt_logprobs_dict, 0)
        except AttributeError:  # The V2 model runner.
            scorer = runner.prompt_logprobs_worker
            scorer.compute_prompt_logprobs = self._scoring(scorer.compute_prompt_logprobs, 1)
            scorer.compute_prompt_token_id_logprobs = self._scoring(
                scorer.compute_prompt_token_id_logprobs, 1
            )

    def _scoring(self, score: Callable[..., Any], position: int) -> Callable[..., Any]:
        def patched(*args: Any, **kwargs: Any) -> Any:
            self._batch = args[position]
            try:
                return score(*args, **kwargs)
            finally:
                self._batch = None

        return patched

    def _compute_logits(self, states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if self._batch is not None:  # Both model runners pass slices of the batch.
            offset = int(states.storage_offset()) - int(self._batch.storage_offset())
            self._first_token = offset // self._batch.stride(0)
        return self._vllm_logits(states, *args, **kwargs)

    def _add_adapters(self, logits: Any, states: Any, down: Any, up: Any, scale: float) -> Any:
        if self._batch is None:
            return self._vllm_add(logits, states, down, up, scale)
        slots = self._kernels.token_lora_indices[self._first_token :][: len(states)]
        runs, lengths = slots.unique_consecutive(return_counts=True)
        end = 0
        for slot, length in zip(runs.tolist(), lengths.tolist(), strict=True):
            start, end = end, end + length
            if slot >= 0:
                narrow = (states[start:end].to(down.dtype) @ down[slot, 0].T).to(logits.dtype)
                wide = up[slot, 0].T.to(logits.dtype)
                logits[start:end, : wide.shape[1]].addmm_(narrow, wide, alpha=scale)
        return logits
