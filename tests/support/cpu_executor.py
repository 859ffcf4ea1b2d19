"""Runs the model in the engine's core process on a CPU, as podllm does and as vLLM does on a GPU.

There vLLM turns `uni` into `mp`, so its own programs name this class instead. It also gives
them podllm's threads and allocator settings.
"""

from vllm.utils.ompmultiprocessing import OMPProcessManager
from vllm.v1.executor.uniproc_executor import UniProcExecutor

from podllm.engine.start.cpu_fork import prepare_to_compute


class CpuExecutor(UniProcExecutor):
    def _init_executor(self) -> None:
        prepare_to_compute(len(OMPProcessManager(self.vllm_config).cpu_lists[0]))
        super()._init_executor()
