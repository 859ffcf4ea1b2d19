"""`podllm batch`, with `FakeEngine` in each engine that it starts."""

import os
import sys
from pathlib import Path

from podllm.cli import main


def use_fake_engines():
    here = Path(__file__).parent
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, [here / "fake_site", here.parents[1]]))


if __name__ == "__main__":
    use_fake_engines()
    sys.argv.insert(1, "batch")
    main()
