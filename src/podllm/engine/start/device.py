"""What the driver says of a GPU. It is asked through NVML, which does not open CUDA."""

from contextlib import suppress
from dataclasses import dataclass

from vllm import platforms
from vllm.utils.import_utils import import_pynvml


@dataclass
class Device:
    """Its memory is in bytes, and 0 where the driver does not tell."""

    is_mig_slice: bool = False
    memory: int = 0
    free_memory: int = 0


def read_device(index: int = 0) -> Device:
    """Describe one of the visible GPUs."""
    platform, nvml, device = platforms.current_platform, import_pynvml(), Device()
    if not platform.is_cuda():
        return device
    with suppress(nvml.NVMLError):
        nvml.nvmlInit()
        try:
            handle = nvml.nvmlDeviceGetHandleByIndex(
                platform.device_id_to_physical_device_id(index)
            )
            with suppress(nvml.NVMLError):  # Most cards have no such mode.
                device.is_mig_slice = bool(nvml.nvmlDeviceGetMigMode(handle)[0])
            if device.is_mig_slice:  # A container may not ask about the whole card's memory.
                handle = nvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, 0)
            memory = nvml.nvmlDeviceGetMemoryInfo(handle)
            device.memory, device.free_memory = memory.total, memory.free
        finally:
            nvml.nvmlShutdown()
    return device
