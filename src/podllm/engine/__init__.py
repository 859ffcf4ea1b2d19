"""Everything that touches vLLM. Importing this package itself loads nothing heavy."""

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from podllm.config import Config
from podllm.engine.start.clock import StartupClock
from podllm.engine.start.quiet import hide_chatter
from podllm.engine.start.start_method import StartMethod
from podllm.jobs.engine_protocol import Engine
from podllm.system.patching import unfit_library


@contextmanager
def open_engine(
    config: Config, clock: StartupClock, host_checked: Callable[[], None]
) -> Iterator[Engine]:
    """Check the settings, fetch the model and load it. Raises `StartupError`.

    `host_checked` waits for the checks of the host, which run beside the imports.
    """
    hide_chatter(config.settings.log_level)
    method = StartMethod(config.environ)

    from podllm.engine.start.prepare import prepare

    with ExitStack() as children:
        with _collector_paused(), _missing_names_explained():
            options = prepare(config, clock, children, before_download=host_checked)
            with clock.phase("import"):
                from podllm.engine.start.load import load
        host_checked()
        with load(options, clock, method) as engine:
            children.close()
            yield engine


@contextmanager
def _missing_names_explained() -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise unfit_library("start", error) from error


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Pause the garbage collector, which would take a quarter of the imports' time.

    Freezing their objects also keeps the forked engine's collector from copying their pages.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        # With so few objects left to it, the collector would go over a large answer many times.
        # Full passes are mostly left to `release_memory_soon`, which picks its moment.
        gc.set_threshold(10_000, 10, 100)
        gc.enable()
