"""The environment, resolved into one `Config`."""

from podllm.config.environment import read_environment
from podllm.config.findings import Findings
from podllm.config.resolve import Config, with_options
from podllm.config.settings import Settings

__all__ = ["Config", "Findings", "Settings", "read_environment", "with_options"]
