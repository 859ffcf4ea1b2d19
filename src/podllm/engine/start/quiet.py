"""Keeps the libraries' notes about their own workings out of a log that asks only for warnings."""

import logging
import os
import re
import warnings

# By logger. None of these is for the user to act on, or says anything about this model.
_CHATTER = {
    "vllm.triton_utils.importing": "Triton is installed, but doesn't include CPU",
    "vllm.platforms.cpu": "Triton is not installed|Reset SSM cache type",
    "vllm.config.vllm": "Enforce eager set|Inductor compilation was disabled|Model Runner V2 req",
    "vllm.v1.worker.cpu_worker": ".* is not found in LD_PRELOAD",
    "vllm.model_executor.models.utils": "Attempted to load weight .* with dtype",
    "torch.utils.cpp_extension": "No CUDA runtime is found",
}


def hide_chatter(log_level: str) -> None:
    """Call it before vLLM is imported. Forked children inherit it."""
    if log_level in ("DEBUG", "INFO"):
        return
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    warnings.filterwarnings("ignore", category=FutureWarning, module="vllm")
    for name, start in _CHATTER.items():
        logging.getLogger(name).addFilter(_Unless(start))


class _Unless(logging.Filter):
    """Passes every record but those whose message starts this way."""

    def __init__(self, start: str) -> None:
        super().__init__()
        self._start = re.compile(start)

    def filter(self, record: logging.LogRecord) -> bool:
        return not self._start.match(record.getMessage())
