"""Spreads a batch over several engines with Ray Data.

Only the answering moves. Rows are read on this machine and results are saved on it, so the
cluster needs no shared disk, and order and resuming are those of any other batch.
"""

import logging
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from functools import partial
from math import prod
from typing import Any

from podllm.batch.answering import Save, answer_group, unsaved_groups
from podllm.batch.display import say
from podllm.batch.identity import ENGINE_OPTIONS
from podllm.batch.options import Options
from podllm.batch.progress import SavedRows
from podllm.batch.reading.data_set import DataSet
from podllm.client import LocalEngine
from podllm.config.names import variables
from podllm.errors import InvalidRequest, PodllmError, ServerError, read_error
from podllm.jobs.casts import whole

Block = dict[str, Any]
"""One Ray row: a group of rows, its results, or the error that ends the run."""

_RESTARTS = 3
# An engine works in processes of its own. Whole cores would leave Ray's own tasks none.
_CPUS_PER_ACTOR = 0.25
_THIS_MACHINE_ONLY = ("CUDA_VISIBLE_DEVICES", "VLLM_HOST_IP")


def answer_on_ray(
    options: Options, data: DataSet, saved: SavedRows, on_ready: Callable[[], None], save: Save
) -> None:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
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
        answered = _pipeline(ray, options, partial(_read, data, saved, options.batch_size))
        say(f"Loading the model on {options.instances} engines.")
        on_ready()
        for bundle in answered.iter_internal_ref_bundles():
            for block in ray.get(bundle.block_refs):
                for content in block["content"].to_pylist():
                    save(_unpack(content))
    except ray.exceptions.RayError as error:
        cause = str(error).strip().splitlines()[-1]
        raise ServerError(f"Ray gave up, after restarting lost engines: {cause}") from None
    finally:
        ray.shutdown()


def _pipeline(ray: Any, options: Options, read: Callable[[Block], Iterator[Block]]) -> Any:
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    context.target_max_block_size = 1  # So that each group is a block, and so a task, of its own.
    # Or the first engine to be ready would take all of a small batch.
    context.wait_for_min_actors_s = 3600
    logging.getLogger("ray.data").setLevel(logging.ERROR)

    here = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(
        ray.get_runtime_context().get_node_id(), soft=False
    )
    groups = ray.data.range(1).map_batches(read, num_cpus=0, scheduling_strategy=here)
    return groups.map_batches(
        _Engine,
        fn_constructor_args=[options],
        batch_size=None,
        compute=ray.data.ActorPoolStrategy(
            size=options.instances, max_tasks_in_flight_per_actor=options.jobs_at_once
        ),
        max_concurrency=options.jobs_at_once,
        max_restarts=_RESTARTS,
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
            yield _pack(group)
    except PodllmError as error:
        yield _pack(error.text())


class _Engine:
    """An actor. Ray starts a lost one again, and gives it the groups that were lost with it."""

    def __init__(self, options: Options) -> None:
        self._defaults = options.defaults
        self._failure: PodllmError | None = None
        try:
            self._engine = LocalEngine(options.engine, _actor_environment(options))
            self._connection = self._engine.connect()
        except PodllmError as error:
            self._failure = error

    async def __call__(self, block: Block) -> Block:
        if self._failure:
            return _pack(self._failure.text())
        results = []
        for content in block["content"]:
            if isinstance(group := pickle.loads(content), str):
                return _pack(group)
            try:
                results += await answer_group(self._connection, group, self._defaults)
            except PodllmError as error:
                print(error.message, file=sys.stderr, flush=True)
                os._exit(1)  # An actor without its engine is as good as lost.
        return _pack(results)


def _actor_environment(options: Options) -> dict[str, str]:
    """A node keeps its own paths and devices. What decides the answers comes from the command."""
    deciding = {variable for name in ENGINE_OPTIONS for variable in variables(name)}
    given = {k: v for k, v in options.environ.items() if k not in _THIS_MACHINE_ONLY}
    return given | {name: value for name, value in os.environ.items() if name not in deciding}


def _pack(content: Any) -> Block:
    return {"content": [pickle.dumps(content)]}


def _unpack(packed: bytes) -> Any:
    if isinstance(content := pickle.loads(packed), str):
        raise read_error(content)
    return content
