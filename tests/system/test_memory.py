import gc
import threading
import weakref

import pytest

from podllm.system import memory, threads


class Cycle:
    def __init__(self, megabytes):
        self.itself, self.load = self, b"a" * (megabytes << 20)


@pytest.fixture
def release(monkeypatch):
    """Runs `release_memory_soon` to its end, in a process that collects nothing by itself."""
    monkeypatch.setattr(memory, "_DELAY_SECONDS", 0)
    monkeypatch.setattr(memory, "_scheduled", threading.Lock())
    monkeypatch.setattr(memory, "_collected_size", 0)
    monkeypatch.setattr(threads, "_busy_until", 0)
    monkeypatch.setattr(threading.Timer, "start", threading.Timer.run)
    gc.disable()
    memory.release_memory_soon()
    yield memory.release_memory_soon
    gc.enable()


@pytest.mark.parametrize(("megabytes", "is_kept"), [(0, True), (100, False)])
def test_only_growth_is_worth_a_collection(release, megabytes, is_kept):
    garbage = weakref.ref(Cycle(megabytes))
    release()
    assert bool(garbage()) == is_kept


async def test_nothing_is_collected_while_a_large_answer_is_laid_out(release):
    garbage = weakref.ref(Cycle(100))
    await threads.compute(release)
    assert garbage()
