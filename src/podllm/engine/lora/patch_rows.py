"""Gives each row of a batch its own job's adapter, in two places where vLLM does not."""

from typing import Any

import torch
import vllm
from vllm.lora.layers.logits_processor import LogitsProcessorWithLoRA

from podllm.system.patching import require, wrap

_PURPOSE = "keep one job's adapter from another"


def keep_rows_apart(worker: Any) -> None:
    """Call it once, when the model is loaded."""
    model = worker.get_model()
    for module in model.modules():
        if isinstance(module, LogitsProcessorWithLoRA):
            _PromptScoring(worker.model_runner, model, module.punica_wrapper)
            break
    if vllm.__version__.startswith("0.32.") and worker.device.type == "cpu":
        from vllm.lora.ops.torch_ops import lora_ops
        from vllm.lora.punica_wrapper import punica_cpu

        wrap(punica_cpu, "bgmv_expand", _skip_plain_rows, _PURPOSE)
        for name in ("bgmv_expand", "bgmv_expand_slice"):
            wrap(lora_ops, name, _skip_plain_rows, _PURPOSE)


def _skip_plain_rows(
    expand: Any, rows: Any, weights: Any, output: Any, slots: Any, /, *args: Any, **kwargs: Any
) -> None:
    """A row with no adapter has slot -1, which vLLM 0.32's CPU code takes for the last slot."""
    expand(rows.masked_fill((slots < 0)[:, None], 0), weights, output, slots, *args, **kwargs)


class _PromptScoring:
    """The output layer looks adapters up by sequence, but prompt logprobs have a row per token.

    Left alone, that kills the engine on a CPU, and on a GPU gives the wrong rows an adapter.
    """

    def __init__(self, runner: Any, model: Any, kernels: Any) -> None:
        self._kernels = kernels
        self._batch: torch.Tensor | None = None
        """The step's hidden states, while its prompts are scored."""
        self._first_token = 0
        require(_PURPOSE, lambda: type(kernels).token_lora_indices)
        wrap(model, "compute_logits", self._compute_logits, _PURPOSE)
        wrap(kernels, "add_lora_logits", self._add_adapters, _PURPOSE)
        if hasattr(runner, "_get_prompt_logprobs_dict"):  # The older model runner.
            wrap(runner, "_get_prompt_logprobs_dict", self._score, _PURPOSE)
        else:
            for name in ("compute_prompt_logprobs", "compute_prompt_token_id_logprobs"):
                wrap(runner.prompt_logprobs_worker, name, self._score, _PURPOSE)

    def _score(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._batch = next(filter(torch.is_tensor, args))
        try:
            return original(*args, **kwargs)
        finally:
            self._batch = None

    def _compute_logits(self, original: Any, states: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._batch is not None:  # Both model runners pass slices of the batch.
            offset = int(states.storage_offset()) - int(self._batch.storage_offset())
            self._first_token = offset // self._batch.stride(0)
        return original(states, *args, **kwargs)

    def _add_adapters(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._batch is None:
            return original(*args, **kwargs)
        logits, states, down, up, scale = args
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
