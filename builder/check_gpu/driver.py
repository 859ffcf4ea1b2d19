"""A stand-in for NVIDIA's driver: its two libraries, `nvidia-smi`, and torch's way to them."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from builder.tools import ROOT, run

HOST_VERSION, COMPAT_VERSION = 13000, 13990
_SOURCES = Path(__file__).parent
_NVIDIA_SMI = """#!/bin/sh
echo "$STAND_IN_GPUS" | { read -r count capability memory name; echo "$name, $capability"; }
"""


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: str
    mebibytes: int


ADA = Gpu("NVIDIA L4", "8.9", 23034)
ADA_48 = Gpu("NVIDIA L40S", "8.9", 46068)
HOPPER = Gpu("NVIDIA H100 80GB HBM3", "9.0", 81559)
BLACKWELL = Gpu("NVIDIA B200", "10.0", 183359)
MIG_48 = Gpu("NVIDIA RTX PRO 6000 Blackwell Server Edition MIG 2g.48gb", "12.0", 48512)


class Driver:
    """Builds itself in `folder`, with a forward-compatibility library in `compat`."""

    def __init__(self, folder: Path) -> None:
        self._folder, self.compat = folder, folder / "compat"
        self.compat.mkdir(parents=True, exist_ok=True)
        _compile("nvml.c", folder / "libnvidia-ml.so.1")
        _compile("cuda.c", folder / "libcuda.so.1", f"-DVERSION={HOST_VERSION}")
        _compile("cuda.c", self.compat / "libcuda.so.1", f"-DVERSION={COMPAT_VERSION}")
        shutil.copyfile(_SOURCES / "runtime.py", folder / "sitecustomize.py")
        (folder / "nvidia-smi").write_text(_NVIDIA_SMI)
        (folder / "nvidia-smi").chmod(0o755)

    def environment(self, gpu: Gpu, count: int) -> dict[str, str]:
        return {
            "STAND_IN_GPUS": f"{count} {gpu.capability} {gpu.mebibytes} {gpu.name}",
            "LD_LIBRARY_PATH": str(self._folder),
            "PYTHONPATH": f"{self._folder}:{ROOT}",
            "PATH": f"{self._folder}:/usr/bin:/bin",
        }


def _compile(source: str, library: Path, *options: str) -> None:
    soname = f"-Wl,-soname,{library.name}"
    run("cc", "-shared", "-fPIC", soname, *options, "-o", library, _SOURCES / source)
