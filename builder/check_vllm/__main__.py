import argparse
import sys
import tempfile
from importlib import metadata
from pathlib import Path

from builder.check_vllm.signatures import misfits
from builder.check_vllm.vocabulary import vanished_names
from builder.tools import ROOT, get_uv, package_folder, run


def unpack_wheel(version: str | None, folder: Path) -> str:
    """Unpack the official wheel, and return its version."""
    wanted = f"vllm=={version.removeprefix('v')}" if version else "vllm"
    options = ["--quiet", "--no-deps", "--no-cache", "--only-binary", ":all:"]
    options += ["--python", sys.executable, "--python-platform", "x86_64-manylinux_2_35"]
    run(get_uv(), "pip", "install", *options, "--target", folder, wanted)
    (wheel,) = metadata.distributions(path=[str(folder)])
    return wheel.version


def main() -> None:
    parser = argparse.ArgumentParser(prog="make check-vllm")
    parser.add_argument("version", nargs="?", help="by default the newest release")
    engine = ROOT / "src" / "podllm" / "engine"
    with tempfile.TemporaryDirectory() as scratch:
        version = unpack_wheel(parser.parse_args().version, Path(scratch))
        release = Path(scratch, "vllm")
        problems = misfits(engine, release)
        problems += vanished_names(engine, package_folder("vllm"), release)
    if problems:
        sys.exit("\n".join([*problems, f"engine/ does not fit vLLM {version}."]))
    print(f"Every name that engine/ uses is in vLLM {version}, and every call fits.")


if __name__ == "__main__":
    main()
