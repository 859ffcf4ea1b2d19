"""Every use of Ray's internals."""

from collections.abc import Iterator
from typing import Any

from podllm.system.patching import require

BLOCKS_PER_READ = 32
LOOPBACK_ONLY = {"_node_ip_address": "127.0.0.1"}
"""For `ray.init`, whose private Ray would otherwise listen on the network."""


def read_blocks_faster(context: Any) -> None:
    """Raise Ray's read-ahead. Its own 2 blocks, ten times a second, would starve a cluster."""
    require("keep Ray's engines busy", lambda: context._max_num_blocks_in_streaming_gen_buffer)
    context._max_num_blocks_in_streaming_gen_buffer = BLOCKS_PER_READ


def finished_blocks(ray: Any, pipeline: Any) -> Iterator[Any]:
    """Yield each block as it ends. `iter_batches` would hold it until later ones have come."""
    require("save Ray's results as they come", lambda: pipeline.iter_internal_ref_bundles)
    for bundle in pipeline.iter_internal_ref_bundles():
        yield from ray.get(bundle.block_refs)
