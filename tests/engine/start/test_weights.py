import multiprocessing
from unittest import mock

import pytest

from podllm.config import Findings
from podllm.engine.start.clock import StartupClock
from podllm.engine.start.prepare import wait_for_weights
from podllm.errors import HostError
from podllm.models import download, page_cache
from podllm.models.download import Download
from podllm.models.locate import CacheDirs
from podllm.models.refs import ModelRef, Role
from podllm.system.processes import in_fork
from tests.models.samples import MODEL
from tests.support.hub import files_of, hub_in_this_process

# The clock needs the alarm signal for itself.
pytestmark = pytest.mark.timeout(method="thread")

REFS = [ModelRef(Role.MODEL, "org/model", "MODEL_NAME")]


@pytest.fixture
def hub(monkeypatch):
    monkeypatch.setattr(download, "_PROGRESS_EVERY", 0.01)
    with hub_in_this_process() as hub:
        hub.publish("org/model", MODEL)
        yield hub


@pytest.fixture
def caches(tmp_path):
    return CacheDirs([tmp_path], [tmp_path])


def fetch(caches, clock, timeout=600):
    with Download(REFS, caches) as weights:
        (found,) = weights.found(Findings())
        with clock.deadline(timeout):
            wait_for_weights(weights, clock)
    return found


def test_a_download_that_stands_still_ends_at_the_deadline(hub, caches):
    hub.hold_after, clock = 100_000, StartupClock()
    with pytest.raises(HostError, match=r"'download'.*STARTUP_TIMEOUT"):
        fetch(caches, clock, timeout=0.3)


def test_a_download_that_moves_puts_the_deadline_off(hub, caches):
    hub.cut_after, clock = 500_000, StartupClock()
    with mock.patch.object(clock, "extend") as extend:
        found = fetch(caches, clock)
    assert files_of(found.folder) == MODEL
    assert sum(call.args[0] for call in extend.mock_calls) > clock.seconds["download"] / 2


def test_a_search_that_is_killed_is_a_fault_of_the_host(caches, monkeypatch):
    monkeypatch.setattr(download, "locate_all", lambda *_: download.os._exit(9))
    with Download(REFS, caches) as weights, pytest.raises(HostError, match="code 9"):
        weights.found(Findings())


@pytest.mark.parametrize(("least_free", "waits"), [("100", True), ("0", False)])
def test_only_a_download_that_would_fill_the_disk_waits_for_the_checks(
    hub, caches, tmp_path, monkeypatch, least_free, waits
):
    monkeypatch.setenv("RUNPOD_MIN_DISK_PERCENT", least_free)
    monkeypatch.setattr(download, "_ROOT", tmp_path)
    monkeypatch.setattr(download, "_LEFT_FREE", 0)

    def weights_on_disk():
        return len(list(tmp_path.rglob("snapshots/*/model.safetensors")))

    def weights_at_each_wait():
        seen = []
        parent = mock.Mock(recv=lambda: seen.append(weights_on_disk()))
        download._find_and_fetch(parent, REFS, caches, eager=True, warm=True)
        return seen

    assert in_fork(weights_at_each_wait) == ([0] if waits else [])
    assert files_of(next(tmp_path.rglob("snapshots/*"))) == MODEL


def test_weights_on_the_disk_are_read_ahead_if_they_fit(hub, caches, monkeypatch):
    def bytes_read():
        with Download(REFS, caches, eager=True, warm=True) as weights:
            weights.result()
            return read.value

    def count(file, offset):
        read.value += len(file.read_bytes()[offset:])

    fetch(caches, StartupClock())
    read = multiprocessing.Value("q")
    monkeypatch.setattr(page_cache, "_read_piece", count)
    with mock.patch.object(page_cache, "fits_in_page_cache", return_value=False):
        assert bytes_read() == 0
    monkeypatch.setattr(page_cache, "fits_in_page_cache", lambda _: True)
    assert bytes_read() == len(MODEL["model.safetensors"])
