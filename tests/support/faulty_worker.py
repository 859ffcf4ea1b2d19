"""vLLM's CPU worker (`WORKER_CLS`), failing as a GPU's would: once for each word in `FAULTS`.

A lock on that file stands for the GPU's memory. Each failed try leaves a process that holds it.
"""

import fcntl
import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import torch
from vllm.config import CompilationConfig
from vllm.utils.import_utils import import_pynvml
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.worker.cpu_worker import CPUWorker

STATE_BLOCKS = 24


class FaultyWorker(CPUWorker):
    def initialize_from_config(self, *args, **kwargs):
        path = Path(os.environ["FAULTS"])
        memory = os.open(path, os.O_RDONLY)
        fcntl.flock(memory, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if faults := path.read_text().split():
            path.write_text(" ".join(faults[1:]))
            subprocess.Popen(["sleep", "120"], pass_fds=[memory])
            getattr(self, faults[0])()
        return super().initialize_from_config(*args, **kwargs)

    def hybrid(self):
        CompilationConfig(cudagraph_mode="FULL_DECODE_ONLY").resolve_cudagraph_mode_and_sizes(
            AttentionCGSupport.UNIFORM_BATCH,
            "GDN_ATTN",
            kv_cache_config=SimpleNamespace(has_mamba_layers=True, num_blocks=STATE_BLOCKS),
            max_num_reqs=self.scheduler_config.max_num_seqs,
        )

    def memory(self):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")

    def host(self):
        nvml = import_pynvml()
        raise nvml.NVMLError(nvml.NVML_ERROR_GPU_IS_LOST)
