"""`make pins`: resolves pyproject.toml into exact versions, keeping the pins that still fit."""

import sys

from builder.tools import get_uv, overrides_file, pins_file, run

_OPTIONS = """
    --extra parquet --extra datasets --extra ray --group dev
    --universal --python-version 3.11 --no-annotate --quiet
"""


def main() -> None:
    for engine in ("cpu", "gpu"):
        command = [get_uv(), "pip", "compile", "pyproject.toml", "--extra", engine]
        command += ["--overrides", overrides_file(engine)]
        output = ["--output-file", pins_file(engine), "--custom-compile-command", "make pins"]
        run(*command, *_OPTIONS.split(), *output, *sys.argv[1:])


if __name__ == "__main__":
    main()
