"""The image's second step: stores the model that the build arguments name, if they name one."""

import os
import sys
import tempfile
from pathlib import Path

from builder.tools import run


def main(token_file: Path) -> None:
    if not os.environ.get("MODEL_NAME", "").strip():
        print("No MODEL_NAME was given, so the image holds no model.")
        return
    if token_file.exists():
        os.environ["HF_TOKEN"] = token_file.read_text().strip()
    # The hub client's own logs and transfer cache are to reach no layer.
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["HF_HOME"] = scratch
        run(sys.executable, "-m", "podllm", "download", "--bake")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
