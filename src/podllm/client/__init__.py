"""Generator, local and remote: one client of RunPod's HTTP API, wherever the engine runs."""

from podllm.client.connection import Connection, connect
from podllm.client.generator import Generator
from podllm.client.local import LocalEngine
from podllm.client.one_call import generate
from podllm.client.results import Answer, Sample

__all__ = ["Answer", "Connection", "Generator", "LocalEngine", "Sample", "connect", "generate"]
