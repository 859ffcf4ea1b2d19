import multiprocessing
from unittest import mock

import pytest

from podllm.engine.start.clock import StartupClock
from podllm.engine.start.weights import Weights
from podllm.errors import HostError
from podllm.models import download, head_start
from podllm.models.locate import CacheDirs, locate_all
from podllm.models.refs import ModelRef, Role
from tests.models.samples import MODEL
from tests.support.hub import files_of, hub_in_this_process

# The clock needs the alarm signal for itself.
pytestmark = pytest.mark.timeout(method="thread")


@pytest.fixture
def hub(monkeypatch):
    monkeypatch.setattr(download, "_LOOK_EVERY", 0.01)
    with hub_in_this_process() as hub:
        hub.publish("org/model", MODEL)
        yield hub


@pytest.fixture
def found(hub, tmp_path):
    return locate_all([ModelRef(Role.MODEL, "org/model", "MODEL_NAME")], CacheDirs([], [tmp_path]))


def test_a_download_that_stands_still_ends_at_the_deadline(hub, found):
    hub.hold_after, clock = 1000, StartupClock()
    with pytest.raises(HostError, match=r"'download'.*STARTUP_TIMEOUT"), clock.deadline(0.3):
        Weights().fetch(found, clock)


def test_a_download_that_moves_puts_the_deadline_off(hub, found):
    hub.cut_after, clock = 500_000, StartupClock()
    with mock.patch.object(clock, "extend") as extend:
        Weights().fetch(found, clock)
    assert files_of(found[0].folder) == MODEL
    assert sum(call.args[0] for call in extend.mock_calls) > clock.seconds["download"] / 2


def search(weights, caches, name="org/model"):
    refs = [ModelRef(Role.MODEL, name, "MODEL_NAME")]
    return weights.search(refs, caches, fetch=True, read=True).result()


def test_a_download_that_would_fill_the_disk_waits_for_the_checks(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("RUNPOD_MIN_DISK_PERCENT", "100")
    monkeypatch.setattr(head_start, "_ROOT", tmp_path)
    with Weights() as weights:
        found = search(weights, CacheDirs([], [tmp_path]))
        assert weights._early.done(60)
        assert "model.safetensors" not in hub.downloaded()
        weights.fetch(found, StartupClock())
    assert files_of(found[0].folder) == MODEL


def test_weights_on_the_disk_are_read_ahead_if_they_fit(hub, found, monkeypatch):
    def bytes_read():
        with Weights() as weights:
            search(weights, CacheDirs([], []), found[0].path)
            assert weights._early.done(60)
            return read.value

    def count(file, offset):
        read.value += len(file.read_bytes()[offset:])

    Weights().fetch(found, StartupClock())
    read = multiprocessing.Value("q")
    monkeypatch.setattr(head_start, "_read_piece", count)
    with mock.patch.object(head_start, "fits_in_page_cache", return_value=False):
        assert bytes_read() == 0
    monkeypatch.setattr(head_start, "fits_in_page_cache", lambda _: True)
    assert bytes_read() == len(MODEL["model.safetensors"])
