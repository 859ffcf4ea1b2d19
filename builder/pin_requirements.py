"""`make pins`: resolves pyproject.toml into exact versions, keeping the pins that still fit."""

import sys

from builder.tools import get_uv, pins_file, run

_OPTIONS = """
    --extra parquet --extra ray --group dev --overrides builder/overrides.txt
    --universal --python-version 3.11 --no-annotate --quiet
"""


def main() -> None:
    for engine in ("cpu", "gpu"):
        command = [get_uv(), "pip", "compile", "pyproject.toml", "--extra", engine]
        output = ["--output-file", pins_file(engine), "--custom-compile-command", "make pins"]
        run(*command, *_OPTIONS.split(), *output, *sys.argv[1:])


if __name__ == "__main__":
    main()
