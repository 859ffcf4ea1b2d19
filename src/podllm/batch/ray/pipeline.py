"""Spreads a batch over several engines with Ray Data.

Only the answering moves. Rows are read on this machine and results are saved on it, so the
cluster needs no shared disk, and order and resuming are those of any other batch.
"""

import logging
import os
import socket
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import partial
from math import prod
from typing import Any

from podllm.batch.answering import Save, unsaved_groups
from podllm.batch.display import say
from podllm.batch.options import BatchOptions
from podllm.batch.progress import SavedRows
from podllm.batch.ray import internals
from podllm.batch.ray.actor import Actor, Block, for_actors, pack, unpack
from podllm.batch.reading.data_set import DataSet
from podllm.errors import InvalidRequest, PodllmError, ServerError
from podllm.fields.casts import whole
from podllm.system.tasks import Notifier

# An engine works in processes of its own. Whole cores would leave Ray's own tasks none.
_CPUS_PER_ACTOR = 0.25
_SECONDS_FOR_ALL_TO_START = 3600


def answer_on_ray(
    options: BatchOptions,
    data: DataSet,
    saved: SavedRows,
    on_ready: Callable[[float], None],
    record: Callable[[dict[str, str]], None],
    save: Save,
) -> None:
    """Answer the unsaved rows. `on_ready` is told how many seconds ago the answering began.

    `record` is told each group's model, since the nodes' copies may differ.
    """
    options.config.findings.raise_errors()  # No actor would see a misspelt variable.
    # With auto-connect, a thread of Ray's that outlives the shutdown starts a new Ray.
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_AUTO_CONNECT="0")
    try:
        import ray.data
    except ImportError:
        raise InvalidRequest("--instances needs Ray: install podllm[ray].") from None

    if address := options.environ.get("RAY_ADDRESS"):
        check_address(address)
    try:
        local = {"include_dashboard": False, **internals.LOOPBACK_ONLY}
        ray.init(address or "local", logging_level=logging.ERROR, **({} if address else local))
    except (ConnectionError, ValueError) as error:
        raise ServerError(
            f"Ray cannot be reached at {address or 'this machine'}: {error}"
        ) from None
    try:
        with closing(_answers(ray, options, data, saved)) as answers:
            for number, (results, revisions, seconds) in enumerate(answers):
                if number == 0:
                    on_ready(seconds)
                record(revisions)
                save(results)
    except ray.exceptions.RayError as error:
        raise ServerError(f"Ray failed: {str(error).strip().splitlines()[-1]}") from None
    finally:
        ray.shutdown()


def check_address(address: str) -> None:
    """Refuse a wrong address at once. Ray itself would try it for many minutes."""
    if "://" in address:
        raise InvalidRequest(
            f"RAY_ADDRESS must be auto or the head's HOST:PORT, got {address}. "
            "Ray Data has to be run on one of the cluster's nodes."
        )
    host, _, port = address.rpartition(":")
    if host and port.isdecimal():
        try:
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        except OSError as error:
            raise ServerError(f"Nothing answers at RAY_ADDRESS ({address}): {error}") from None


def _answers(
    ray: Any, options: BatchOptions, data: DataSet, saved: SavedRows
) -> Generator[Any, None, None]:
    """Yield each group's results, model and seconds. Closing this stops the pipeline."""
    node = ray.get_runtime_context().get_node_id()
    here = {"num_cpus": 0, "label_selector": {"ray.io/node-id": node}}
    _configure(ray.data.DataContext.get_current())
    counter = ray.remote(**here)(_GroupCounter).remote()
    read = partial(_read, for_actors(options), data, saved, counter)
    groups = ray.data.range(1).map_batches(read, **here)
    pipeline = _on_engines(ray, options, groups)
    say(f"Loading the model on {options.instances} engines.")
    for block in internals.finished_blocks(ray, pipeline):
        for content in block["content"].to_pylist():
            yield unpack(content)
            counter.add_one.remote()


def _configure(context: Any) -> None:
    context.enable_progress_bars = context.print_on_execution_start = False
    context.target_max_block_size = 1  # So that each group is a block, and so a task, of its own.
    internals.read_blocks_faster(context)
    # Or the first engine to be ready would take all of a small batch.
    context.wait_for_min_actors_s = _SECONDS_FOR_ALL_TO_START
    context.execution_no_progress_timeout_s = -1  # Each engine watches for its own stall.
    logging.getLogger("ray.data").setLevel(logging.ERROR)


def _on_engines(ray: Any, options: BatchOptions, groups: Any) -> Any:
    pool = ray.data.ActorPoolStrategy(
        size=options.instances,
        max_tasks_in_flight_per_actor=options.jobs_at_once,
        max_concurrent_calls_per_actor=options.jobs_at_once,
    )
    return groups.map_batches(
        Actor,
        fn_constructor_args=[for_actors(options)],
        batch_size=1,
        compute=pool,
        num_cpus=_CPUS_PER_ACTOR,
        num_gpus=gpus_per_engine(options, ray.cluster_resources().get("GPU", 0)),
    )


def gpus_per_engine(options: BatchOptions, available: float) -> int:
    if not available:
        return 0
    settings = options.config
    names = [f"{kind}_parallel_size" for kind in ("tensor", "pipeline", "data")]
    each: int = prod(whole(1).read(name, settings.text(name) or 1) for name in names)
    wanted = each * (options.instances or 1)
    if wanted > available:
        shortage = f"{options.instances} engines need {wanted} GPUs, and Ray has {available:g}."
        if not options.environ.get("RAY_ADDRESS"):
            raise InvalidRequest(shortage)
        say(f"{shortage} Waiting for the cluster to grow.")
    return each


class _GroupCounter:
    """An actor that counts the groups answered."""

    def __init__(self) -> None:
        self._count = 0
        self._changed = Notifier()

    async def add_one(self) -> None:
        self._count += 1
        self._changed.notify()

    async def reach(self, count: int) -> None:
        await self._changed.wait_until(lambda: self._count >= count)


def _read(
    options: BatchOptions, data: DataSet, saved: SavedRows, counter: Any, _: Block
) -> Iterator[Block]:
    """Yield groups a little ahead of the engines. Ray alone would fill its whole store."""
    import ray

    if data.commit:
        options.config.export()  # For the hub's client.
    lead = options.jobs_at_once * (options.instances or 1) + internals.BLOCKS_PER_READ
    try:
        for number, group in enumerate(unsaved_groups(data.rows(), saved, options.batch_size)):
            ray.get(counter.reach.remote(number - lead))
            for row in group:
                row.load_media()  # The other nodes do not have this one's files.
            yield pack(group)
    except PodllmError as error:
        yield pack(error)
