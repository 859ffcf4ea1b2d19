"""Spreads a batch over several engines with Ray Data.

Only the answering moves. Rows are read on this machine and results are saved on it, so the
cluster needs no shared disk, and order and resuming are those of any other batch.
"""

import logging
import os
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import partial
from math import prod
from typing import Any

from podllm.batch.answering import Save, unsaved_groups
from podllm.batch.display import say
from podllm.batch.options import Options
from podllm.batch.progress import SavedRows
from podllm.batch.ray_actor import Actor, Block, pack, unpack
from podllm.batch.reading.data_set import DataSet
from podllm.errors import InvalidRequest, PodllmError, ServerError
from podllm.jobs.casts import whole

_Reader = Callable[[Block], Iterator[Block]]

# An engine works in processes of its own. Whole cores would leave Ray's own tasks none.
_CPUS_PER_ACTOR = 0.25
_SECONDS_FOR_ALL_TO_START = 3600


def answer_on_ray(
    options: Options, data: DataSet, saved: SavedRows, on_ready: Callable[[float], None], save: Save
) -> None:
    """`on_ready` is told how many seconds ago the answering began."""
    # Without the second, a thread of Ray's that outlives the shutdown starts a new Ray.
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_AUTO_CONNECT="0")
    try:
        import ray.data
    except ImportError:
        raise InvalidRequest("--instances needs Ray: install podllm[ray].") from None

    address = options.environ.get("RAY_ADDRESS")
    try:
        local = {"include_dashboard": False, "_node_ip_address": "127.0.0.1"}
        ray.init(address or "local", logging_level=logging.ERROR, **({} if address else local))
    except (ConnectionError, ValueError) as error:
        raise ServerError(
            f"Ray cannot be reached at {address or 'this machine'}: {error}"
        ) from None
    try:
        read = partial(_read, data, saved, options.batch_size)
        with closing(_answers(ray, options, read)) as answers:
            for number, (results, seconds) in enumerate(answers):
                if number == 0:
                    on_ready(seconds)
                save(results)
    except ray.exceptions.RayError as error:
        raise ServerError(f"Ray failed: {str(error).strip().splitlines()[-1]}") from None
    finally:
        ray.shutdown()


def _answers(ray: Any, options: Options, read: _Reader) -> Generator[Any, None, None]:
    """Each group's results with the seconds that they took. Closing this stops the pipeline."""
    pipeline = _pipeline(ray, options, read)
    say(f"Loading the model on {options.instances} engines.")
    # Unlike `iter_batches`, this holds no block back until later ones have come.
    for bundle in pipeline.iter_internal_ref_bundles():
        for block in ray.get(bundle.block_refs):
            yield from map(unpack, block["content"].to_pylist())


def _pipeline(ray: Any, options: Options, read: _Reader) -> Any:
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    context.target_max_block_size = 1  # So that each group is a block, and so a task, of its own.
    # Or the first engine to be ready would take all of a small batch.
    context.wait_for_min_actors_s = _SECONDS_FOR_ALL_TO_START
    context.execution_no_progress_timeout_s = -1  # Each engine watches for its own stall.
    logging.getLogger("ray.data").setLevel(logging.ERROR)

    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    groups = ray.data.range(1).map_batches(read, num_cpus=0, label_selector=here)
    pool = ray.data.ActorPoolStrategy(
        size=options.instances,
        max_tasks_in_flight_per_actor=options.jobs_at_once,
        max_concurrent_calls_per_actor=options.jobs_at_once,
    )
    return groups.map_batches(
        Actor,
        fn_constructor_args=[options],
        batch_size=1,
        compute=pool,
        num_cpus=_CPUS_PER_ACTOR,
        num_gpus=gpus_per_engine(options, ray.cluster_resources().get("GPU", 0)),
    )


def gpus_per_engine(options: Options, available: float) -> int:
    if not available:
        return 0
    settings = options.engine_settings()
    names = [f"{kind}_parallel_size" for kind in ("tensor", "pipeline", "data")]
    each: int = prod(whole(1).read(name, settings.text(name) or 1) for name in names)
    wanted = each * (options.instances or 1)
    if wanted > available:
        shortage = f"{options.instances} engines need {wanted} GPUs, and Ray has {available:g}."
        if not options.environ.get("RAY_ADDRESS"):
            raise InvalidRequest(shortage)
        say(f"{shortage} Waiting for the cluster to grow.")
    return each


def _read(data: DataSet, saved: SavedRows, size: int, _: Block) -> Iterator[Block]:
    try:
        for group in unsaved_groups(data.rows(), saved, size):
            yield pack(group)
    except PodllmError as error:
        yield pack(error)
