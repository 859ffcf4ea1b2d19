"""Starts vLLM, and ends its processes afterwards."""

import copy
import gc
import logging
import multiprocessing
import os
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from types import ModuleType

import psutil
from vllm import AsyncEngineArgs
from vllm.platforms import current_platform

from podllm.engine.lora.patch_calls import offer_adapter_calls
from podllm.engine.options import EngineOptions
from podllm.engine.patches import children
from podllm.engine.patches.cpu_sampling import mend_cpu_sampling
from podllm.engine.patches.imports import import_compiler
from podllm.engine.patches.startup import inspecting_models_quickly
from podllm.engine.runtime.app import AppBuilder
from podllm.engine.runtime.health import Health
from podllm.engine.runtime.shared_llm import SharedLLM
from podllm.engine.runtime.steps import step_listener
from podllm.engine.runtime.vllm_engine import VllmEngine
from podllm.engine.start import caches, cpu_fork
from podllm.engine.start.clock import StartupClock
from podllm.engine.start.failures import start_failure
from podllm.engine.start.options.defaults import usage_context
from podllm.engine.start.options.footprint import Footprint
from podllm.engine.start.options.parser import cli_args
from podllm.engine.start.options.startup_profile import chooses_graph_sizes, thin_out_graphs
from podllm.engine.start.start_method import StartMethod
from podllm.engine.structured.patch_manager import use_compiled_constraints
from podllm.engine.structured.serving import constraint_pool
from podllm.jobs.room import StepStats
from podllm.system.log_relay import relaying_children
from podllm.system.processes import in_sessions, kill_all
from podllm.vllm_releases import speed_ups_apply

logger = logging.getLogger(__name__)

_SHUTDOWN_SECONDS = 10


class _LoadedEngine(VllmEngine):
    async def start(self) -> None:
        """Finish the start on the event loop, and from then on keep the compile caches saved."""
        try:
            await super().start()
        except Exception as error:
            raise start_failure(f"{type(error).__name__}: {error}") from error
        self._lifetime.callback(caches.save_in_background(self._settings))


class _LaunchFailed(Exception):
    """Its arguments are the cause and the `VllmConfig`."""


@contextmanager
def load(options: EngineOptions, clock: StartupClock, method: StartMethod) -> Iterator[VllmEngine]:
    """Call it on the main thread with no event loop running, since the engine forks from here."""
    health = Health(options.settings.engine_stall_timeout)
    llm, lifetime = None, ExitStack()
    try:
        llm, builder = _launch_until_it_fits(options, clock, health, method, lifetime)
        yield _LoadedEngine(llm, options.args, options.settings, health, builder)
    finally:
        lifetime.close()
        processes = _engine_processes()
        if llm is not None and health.cause is None:
            llm.shutdown(timeout=_SHUTDOWN_SECONDS)
        kill_all(processes, _SHUTDOWN_SECONDS)


def _launch_until_it_fits(
    options: EngineOptions,
    clock: StartupClock,
    health: Health,
    method: StartMethod,
    lifetime: ExitStack,
) -> tuple[SharedLLM, AppBuilder]:
    """Launch the engine. Where it does not fit, lower what is unset and try again."""
    footprint, phase = Footprint(options), "engine"
    while True:
        args = copy.deepcopy(options.args)  # vLLM writes into those that it is given.
        builder, threads = AppBuilder(options), set(threading.enumerate())
        try:
            with clock.phase(phase):
                return _launch(options, health, builder, method, lifetime), builder
        except _LaunchFailed as failure:
            cause, config = failure.args
        options.args, phase = args, "engine again"
        footprint.lower(cause, config)
        lifetime.close()
        gc.collect()  # vLLM's half-made front end stops its threads when it is collected.
        for thread in set(threading.enumerate()) - threads:
            thread.join(_SHUTDOWN_SECONDS)
            if thread.is_alive():
                method.spawn(f"the failed try left the thread {thread.name}")


def _launch(
    options: EngineOptions,
    health: Health,
    builder: AppBuilder,
    method: StartMethod,
    lifetime: ExitStack,
) -> SharedLLM:
    args, config = options.args, None
    if args.numa_bind:
        method.spawn("NUMA_BIND applies only to a new process")
    if speed_ups_apply() and not args.enforce_eager:
        import_compiler()

    def on_step(step: StepStats) -> None:
        health.on_step()
        llm.room.on_step(step)

    with tempfile.TemporaryDirectory(prefix="podllm-") as folder:
        report, set_up_core = Path(folder, "failure"), partial(_set_up_core, folder)
        try:
            own_graphs = chooses_graph_sizes(args)
            engine_args = AsyncEngineArgs.from_cli_args(args)
            cli_args.propagate_flash_late_interaction(args, engine_args)
            with inspecting_models_quickly():  # A draft model is inspected only now.
                config = engine_args.create_engine_config(usage_context(options.settings))
            if not own_graphs:
                thin_out_graphs(config, options)
            if speed_ups_apply() and method.forks and current_platform.is_cpu():
                cpu_fork.enable(config, executor_chosen=bool(args.distributed_executor_backend))
            constraints = lifetime.enter_context(constraint_pool(config))
            with (
                relaying_children(),
                children.supervised(report, cache(method.settle), set_up_core, _set_up_worker),
                _main_module_hidden(),
                builder.while_engine_loads(config),
            ):
                llm: SharedLLM = SharedLLM.from_vllm_config(
                    config,
                    usage_context=usage_context(options.settings),
                    stat_loggers=[step_listener(on_step)],
                    enable_log_requests=engine_args.enable_log_requests,
                    aggregate_engine_logging=engine_args.aggregate_engine_logging,
                    disable_log_stats=engine_args.disable_log_stats,
                )
            llm.constraints = constraints
            if options.settings.offline_batching:
                llm.keep_batch_full()
            return llm
        except Exception as error:
            logger.debug("The engine failed to start.", exc_info=True)
            # A dead core's children are no longer ours, and may still hold their GPUs.
            sessions = {int(file.stem) for file in Path(folder).glob("*.session")}
            kill_all(_engine_processes() + in_sessions(sessions))
            cause = report.read_text() if report.exists() else f"{type(error).__name__}: {error}"
            silent = "See root cause above" in cause or "See stack trace" in cause
            if silent or config is None:
                raise start_failure(None if silent else cause) from None
            raise _LaunchFailed(cause, config) from None


def _set_up_core(folder: str) -> None:
    Path(folder, f"{os.getpid()}.session").touch()  # The core leads a session of its own.
    offer_adapter_calls()  # With one rank, the model runs in the core.
    cpu_fork.set_up_core()
    mend_cpu_sampling()
    use_compiled_constraints()


def _set_up_worker() -> None:
    offer_adapter_calls()
    cpu_fork.set_up_worker()
    mend_cpu_sampling()


@contextmanager
def _main_module_hidden() -> Iterator[None]:
    """A spawned engine would import the user's handler.py, and so start a worker of its own."""
    main = sys.modules["__main__"]
    sys.modules["__main__"] = ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def _engine_processes() -> list[psutil.Process]:
    found = []
    for child in multiprocessing.active_children():
        if child.name.startswith("EngineCore"):
            with suppress(psutil.NoSuchProcess):
                core = psutil.Process(child.pid)
                found += [core, *core.children(recursive=True)]
    return found
