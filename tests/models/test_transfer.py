import os
import resource
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

import pytest

from podllm.errors import HostError, StartupError
from podllm.models import part
from podllm.models.hub import RemoteFile
from podllm.models.refs import ModelRef, Role
from podllm.models.transfer import Transfer
from podllm.system.processes import in_fork
from tests.models.samples import MODEL, SMALL, WEIGHTS, folder_in
from tests.support.hub import etag_of, files_of
from tests.support.process import Process

NAME = "model.safetensors"
THIRD = len(WEIGHTS) // 3
GLOBAL_VOLUME = ["tests.models.on_global_volume"]


@pytest.fixture
def weights(hub, tmp_path):
    commit = hub.publish("Org/Model", MODEL)
    url = f"{hub.url}/Org/Model/resolve/{commit}/{NAME}"
    file = RemoteFile(NAME, url, etag_of(NAME, WEIGHTS), len(WEIGHTS), None)
    snapshot = tmp_path / "volume/huggingface-cache/hub/models--Org--Model/snapshots" / commit
    weights = Transfer(ModelRef(Role.MODEL, "Org/Model", "MODEL_NAME"), file, snapshot)
    weights.blob.parent.mkdir(parents=True)
    return weights


def offsets(hub):
    return [download.offset for download in hub.downloads if download.name == NAME]


def wait_until(condition):
    """Files and other processes give no events."""
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def let_time_pass(weights):
    for path in part.parts_of(weights.blob):
        os.utime(path, (time.time() - 60,) * 2)


def leave_part(weights, data):
    """Under the name that release f492ee4 gave it."""
    weights.blob.with_suffix(".incomplete").write_bytes(data)
    let_time_pass(weights)


def test_a_killed_workers_download_resumes(hub, weights, start_download, download):
    hub.hold_after = THIRD
    with start_download() as first:
        wait_until(lambda: weights.bytes_here() == THIRD)
        first.popen.kill()
    let_time_pass(weights)
    assert files_of(folder_in(download())) == MODEL
    assert offsets(hub) == [0, THIRD]


@pytest.mark.parametrize("command", [["podllm"], GLOBAL_VOLUME], ids=["network", "global"])
def test_workers_that_start_together_share_one_download(
    hub, weights, start_download, download, command
):
    hub.hold_after = THIRD
    with ExitStack() as stack:
        workers = [stack.enter_context(start_download(command=command)) for _ in range(2)]
        wait_until(lambda: all(w.descendants() or w.popen.poll() is not None for w in workers))
        hub.release.set()
        for worker in workers:
            assert worker.wait() == 0, worker.log
            assert files_of(folder_in(worker.log)) == MODEL
    assert offsets(hub) == [0]
    assert not list(weights.blob.parent.glob("*.incomplete"))
    hub.outage = 504
    assert folder_in(download(command=command)) == weights.snapshot


def test_workers_that_cannot_see_each_others_parts_both_succeed(hub, weights, monkeypatch):
    monkeypatch.setattr(part, "parts_of", lambda _: [])
    hub.hold_after = THIRD
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(weights.run)
        assert hub.holding.wait(120)
        weights.run()
        published = weights.path.stat()
        hub.release.set()
        slow.result()
    assert (weights.path.read_bytes(), weights.path.stat().st_ino) == (WEIGHTS, published.st_ino)


def test_a_file_that_was_half_copied_into_place_is_not_served(hub, download):
    files = SMALL | {"pytorch_model.bin": WEIGHTS}  # A format that does not state its length.
    hub.publish("Org/Model", files)
    download("--die-while-copying", command=GLOBAL_VOLUME, code=2)
    offline = download(command=GLOBAL_VOLUME, code=2, HF_HUB_OFFLINE=1)
    assert "no complete copy" in offline


def test_a_frozen_workers_download_is_taken_over_and_its_waking_does_no_harm(
    hub, weights, start_download
):
    hub.hold_after = hub.spoilt_downloads = THIRD
    with start_download() as frozen:
        wait_until(lambda: weights.bytes_here() == THIRD)
        (downloader,) = frozen.descendants()
        downloader.send_signal(signal.SIGSTOP)
        wait_until(lambda: downloader.status() == "stopped")
        let_time_pass(weights)
        hub.spoilt_downloads = 0
        weights.run()
        hub.release.set()
        time.sleep(0.2)  # A freeze that is shorter than this goes unnoticed, and needs no notice.
        downloader.send_signal(signal.SIGCONT)
        assert frozen.wait() == 0, frozen.log
    assert files_of(folder_in(frozen.log)) == MODEL
    assert offsets(hub) == [0, THIRD]


def test_a_worker_that_waits_for_the_hub_keeps_its_turn(hub, weights, monkeypatch):
    monkeypatch.setattr(part, "PATIENCE", 0.5)
    hub.hold_after = THIRD
    with ThreadPoolExecutor() as pool:
        running = pool.submit(weights.run)
        wait_until(lambda: weights.bytes_here() == THIRD)
        (own,) = part.parts_of(weights.blob)
        written = own.stat().st_mtime
        wait_until(lambda: own.stat().st_mtime > written)
        hub.release.set()
        running.result()


def test_a_connection_that_keeps_breaking_still_gets_there(hub, weights):
    hub.cut_after = 300_000
    weights.run()
    assert weights.path.read_bytes() == WEIGHTS
    assert offsets(hub) == list(range(0, len(WEIGHTS), 300_000))


@pytest.mark.parametrize("left", [b"x" * THIRD, bytes(len(WEIGHTS)), WEIGHTS + b"x"], ids=len)
def test_a_spoilt_part_is_thrown_away(weights, left):
    leave_part(weights, left)
    weights.run()
    assert weights.path.read_bytes() == WEIGHTS


def test_a_file_that_arrives_wrong_is_fetched_again(hub, weights):
    hub.spoilt_downloads = 1
    weights.run()
    assert (weights.path.read_bytes(), offsets(hub)) == (WEIGHTS, [0, 0])


def test_a_file_that_always_arrives_wrong_never_gets_its_name(hub, weights):
    hub.spoilt_downloads = 1000
    with pytest.raises(HostError, match="does not match its checksum"):
        replace(weights, patience=0).run()
    assert not weights.path.exists()


def test_a_mirror_that_cannot_resume_sends_it_all_again(hub, weights):
    hub.honours_ranges = False
    leave_part(weights, WEIGHTS[:THIRD])
    weights.run()
    assert (weights.path.read_bytes(), offsets(hub)) == (WEIGHTS, [0])


def test_a_file_too_large_for_http_is_resumed_through_xet(hub, weights, download):
    hub.offers_xet, hub.largest_over_http = True, 1000
    leave_part(weights, WEIGHTS[:1_700_000])
    assert files_of(folder_in(download())) == MODEL
    assert min(hub.xet_offsets) == 1_500_000


def test_a_xet_download_that_breaks_off_goes_on_through_xet(hub, weights, download):
    hub.offers_xet, hub.largest_over_http, hub.xet_breaks_at = True, 1000, 2_000_000
    assert files_of(folder_in(download())) == MODEL
    assert hub.xet_breaks_at is None


def test_large_and_small_pieces_are_hashed_in_their_order(hub, weights, download):
    hub.offers_xet, hub.xorb_size = True, 1_400_000
    assert files_of(folder_in(download())) == MODEL
    assert sorted(hub.xet_offsets) == [0, 1_400_000, 2_800_000]


@pytest.mark.parametrize(("chosen", "connections"), [({}, 16), ({"HF_XET_HP": "0"}, 4)])
def test_xet_runs_in_high_performance_mode_unless_the_user_chose(chosen, connections):
    program = (
        "from podllm.models.download import _tune_for_xet; _tune_for_xet(); import hf_xet;"
        "print('connections:', hf_xet.XetConfig()['client.ac_initial_download_concurrency'])"
    )
    with Process("-c", program, **chosen) as process:
        assert int(process.wait_for(r"connections: (\d+)")[1]) == connections


def test_a_hub_client_that_has_moved_its_xet_session_is_named(weights, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", False)
    monkeypatch.delattr("huggingface_hub.utils._xet.get_xet_session")
    with pytest.raises(StartupError, match="cannot download through Xet"):
        replace(weights, file=replace(weights.file, xet=object())).run()


def test_a_file_that_needs_xet_says_so(hub, weights):
    hub.largest_over_http = 1000
    with pytest.raises(StartupError, match="HF_HUB_DISABLE_XET"):
        replace(weights, file=replace(weights.file, size=51 * 10**9)).run()


def test_an_outage_midway_is_the_hosts_fault_and_keeps_the_part(hub, weights):
    leave_part(weights, WEIGHTS[:THIRD])
    hub.outage = 503
    with pytest.raises(HostError, match="outage"):
        replace(weights, patience=0.2).run()
    hub.outage = None
    weights.run()
    assert offsets(hub) == [THIRD]


def test_a_rate_limit_midway_is_waited_out(hub, weights):
    hub.limited_for = 1
    weights.run()
    assert len(hub.requests) == 2


def test_a_disk_that_fills_midway_is_named(weights):
    def run_with_a_quota():
        resource.setrlimit(resource.RLIMIT_FSIZE, (THIRD, THIRD))
        weights.run()

    with pytest.raises(StartupError, match=r"cannot be saved under .* MODEL_BASE_PATH"):
        in_fork(run_with_a_quota)
