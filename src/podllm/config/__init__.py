"""The environment, read into podllm's settings; finding the model's files."""

from podllm.config.environment import read_environment
from podllm.config.findings import Findings
from podllm.config.options import read_options, with_options
from podllm.config.settings import Settings

__all__ = ["Findings", "Settings", "read_environment", "read_options", "with_options"]
