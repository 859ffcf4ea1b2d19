import argparse
import sys
import tempfile
import time
from pathlib import Path

from builder.check_gpu.cases import STARTS
from builder.check_gpu.running import Host
from builder.official_vllm import install, newest_release
from podllm.vllm_releases import SHIPPED

QUESTIONS = "questions"
CASES = [*STARTS, QUESTIONS]


def check(version: str, cases: list[str], kept: Path | None) -> list[str]:
    """Return the cases that failed."""
    failed = []
    with tempfile.TemporaryDirectory(prefix="gpu-") as scratch:
        folder = (kept or Path(scratch)).absolute() / version
        python = install(version, folder, "runai-model-streamer")  # The official image has it.
        host = Host(python, Path(scratch))
        for name in cases:
            began, title = time.monotonic(), f"vLLM {version}, {name}"
            if name == QUESTIONS:
                problems = list(host.ask())
            else:
                problems = list(host.start(STARTS[name], is_image=version == SHIPPED.version))
            if problems:
                print(host.log, *problems, sep="\n")
                failed.append(title)
            verdict = "FAILED" if problems else "ok"
            print(f"{title}: {verdict} ({time.monotonic() - began:.0f} s)", flush=True)
    return failed


def main() -> None:
    parser = argparse.ArgumentParser(prog="make check-gpu ARGS=")
    parser.add_argument(
        "--vllm", nargs="+", metavar="VERSION", help="default: the image's release and the newest"
    )
    parser.add_argument("--cases", nargs="+", default=CASES, choices=CASES, help="default: all")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the environments here")
    args = parser.parse_args()
    versions = args.vllm or sorted({SHIPPED.version, newest_release()})
    failed = [case for version in versions for case in check(version, args.cases, args.keep)]
    if failed:
        sys.exit("These failed: " + "; ".join(failed))


if __name__ == "__main__":
    main()
