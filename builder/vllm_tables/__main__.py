import os
import subprocess
import tempfile
from pathlib import Path

from builder.check_gpu.driver import HOPPER, Driver
from builder.official_vllm import INTERPRETER_VARIABLES, install_for_cpu
from builder.tools import ROOT
from podllm.vllm_releases import RELEASES, SHIPPED
from tests.support.environment import STAY_LOCAL


def run(version: str, module: str, variables: dict[str, str]) -> None:
    command = [str(install_for_cpu(version)), "-m", f"builder.vllm_tables.{module}"]
    subprocess.run(command, cwd=ROOT, env=os.environ | STAY_LOCAL | variables, check=True)


def main() -> None:
    for version in RELEASES:
        run(version, "table", INTERPRETER_VARIABLES)
    with tempfile.TemporaryDirectory() as scratch:
        host = Driver(Path(scratch, "driver")).environment(HOPPER, 8)
        run(SHIPPED.version, "caches", host | {"HOME": scratch, "HF_HUB_OFFLINE": "1"})


if __name__ == "__main__":
    main()
