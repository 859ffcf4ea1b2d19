"""The conditions, as vLLM's own parser reads them."""

from typing import Any

from vllm import AsyncEngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser

from benchmarks.conditions import Conditions


def engine_arguments(conditions: Conditions) -> Any:
    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    return parser.parse_args([*conditions.flags, "--disable-log-stats"])
