"""Runs `podllm check` in the CUDA environment for each set of variables, importing vLLM once."""

import json
import os
import sys
from functools import partial
from importlib import import_module

from builder.check_gpu import REPORT
from podllm.config import Config
from podllm.engine.start.report import make_report
from podllm.system.processes import in_fork


def _check(variables: dict[str, str]) -> object:
    os.environ.update(variables)
    return make_report(Config(os.environ))


if __name__ == "__main__":
    import_module("podllm.engine.start.preflight.checks")
    questions = json.loads(sys.argv[1])
    print(REPORT, json.dumps([in_fork(partial(_check, variables)) for variables in questions]))
